// What the dashboard's scripts share. Text from the server only ever enters a page as text nodes.

const TOAST_MS = 8000;

/** The page's own refreshing, which must rest while an action takes the page's subject away. */
export const live = { resting: false, refreshed: Promise.resolve() };

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function parsePage(html) {
  return new DOMParser().parseFromString(html, "text/html");
}

/** The `detail` of a problem, from the text of an answer. */
export function detailOf(text, status) {
  try {
    return JSON.parse(text).detail ?? `The server answered ${status}.`;
  } catch {
    return `The server answered ${status}.`;
  }
}

/** Like fetch, but any failure is an Error with a message for the user. */
export async function request(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (!response.ok) throw new Error(detailOf(await response.text(), response.status));
  return response;
}

/** Resolves to whether the user pressed the button labelled `action`. */
export function askConfirmation(question, action) {
  const dialog = document.getElementById("confirm");
  dialog.querySelector("p").textContent = question;
  dialog.querySelector("[value=yes]").textContent = action;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

let toastTimer;

export function toast(message) {
  const place = document.getElementById("toast");
  place.textContent = message;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => place.replaceChildren(), TOAST_MS);
}

/** Does `work` with the button shown as busy. An error appears in its form, or else as a toast. */
export async function attempt(button, work) {
  if (button.ariaBusy) return;
  const alert = button.form?.querySelector("[role=alert]");
  alert?.replaceChildren();
  button.ariaBusy = "true";
  try {
    await work();
  } catch (error) {
    if (alert) alert.textContent = error.message;
    else toast(error.message);
  } finally {
    button.ariaBusy = null;
  }
}

export function onSubmit(form, work) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    attempt(event.submitter, work);
  });
}
