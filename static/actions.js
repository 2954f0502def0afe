// Buttons and forms that call the server.
//
//   data-call="METHOD URL"   {field} in the URL is replaced by that field of the form
//   data-body="JSON"         a button's body; a form's is made of its other fields
//   data-confirm="QUESTION"  asks first
//   data-then="URL"          where to go afterwards; by default the page is loaded again
//   data-into="ID"           the answer is HTML, which fills that element
//
// A field named "a.b" becomes {"a": {"b": ...}}. One marked data-json is JSON if it parses, and
// null if it is empty. A chosen file is the whole body.

import { askConfirmation, attempt, live, parsePage, request } from "./common.js";

function valueOf(field) {
  if (field.type === "number") return field.valueAsNumber;
  if (!("json" in field.dataset)) return field.value.trim();
  try {
    return JSON.parse(field.value.trim() || "null");
  } catch {
    return field.value.trim();
  }
}

function bodyOf(form, address) {
  const upload = form.querySelector("[type=file]");
  if (upload) return upload.files[0];
  const body = {};
  for (const field of form.elements) {
    if (!field.name || address.includes(`{${field.name}}`)) continue;
    const [outer, inner] = field.name.split(".");
    if (inner) (body[outer] ??= {})[inner] = valueOf(field);
    else body[outer] = valueOf(field);
  }
  return JSON.stringify(body);
}

function filled(address, form) {
  const text = (_, name) => encodeURIComponent(form.elements[name].value.trim());
  return form ? address.replace(/\{(\w+)\}/g, text).replace(/\?\w+=$/, "") : address;
}

async function call(source, form) {
  const { call, body, confirm, then, into } = source.dataset;
  const [method, address] = call.split(" ");
  if (confirm && !(await askConfirmation(confirm, "Delete"))) return;
  const options = { method, body: form ? bodyOf(form, address) : body };
  if (then) {
    live.resting = true;
    await Promise.allSettled([live.refreshed]);
  }
  const response = await request(filled(address, form), options).catch((error) => {
    live.resting = false;
    throw error;
  });
  if (into) {
    const answer = parsePage(await response.text());
    document.getElementById(into).replaceChildren(...answer.body.childNodes);
  } else if (then) {
    location.assign(filled(then, form));
  } else {
    location.reload();
  }
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("button[data-call]");
  if (button) attempt(button, () => call(button));
  const copier = event.target.closest("button[data-copy]");
  if (copier) attempt(copier, () => copy(copier));
});

document.addEventListener("submit", (event) => {
  if (!event.target.dataset.call) return;
  event.preventDefault();
  attempt(event.submitter, () => call(event.target, event.target));
});

async function copy(button) {
  const source = document.getElementById(button.dataset.copy);
  getSelection().selectAllChildren(source);
  await navigator.clipboard?.writeText(source.textContent);
}
