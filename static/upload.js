// Uploads a model that was dropped on the page or chosen, with its external data.

import { askConfirmation, detailOf, onSubmit } from "./common.js";

const form = document.getElementById("upload");
const { files: chooser, graph: name, session } = form.elements;
const zone = form.querySelector(".drop");
const progress = form.querySelector("progress");
let suggested = "";

function modelAmong(files) {
  return files.find((file) => /\.(onnx|onnxtxt|onnxtext)$/i.test(file.name)) ?? files[0];
}

function showChoice() {
  const files = [...chooser.files];
  if (!files.length) return;
  zone.querySelector("strong").textContent = files.map((file) => file.name).join(", ");
  if (name.value === suggested) {
    const stem = modelAmong(files).name.replace(/\.[^.]*$/, "");
    name.value = suggested = stem.replace(/[^A-Za-z0-9._-]+/g, "-");
  }
  name.focus();
}

// fetch does not report an upload's progress.
function put(url, body) {
  return new Promise((resolve, reject) => {
    const call = new XMLHttpRequest();
    call.open("PUT", url);
    call.upload.onprogress = (event) => (progress.value = event.loaded / event.total);
    call.onerror = () => reject(new Error("The upload was cut off."));
    call.onload = () =>
      call.status < 300 ? resolve() : reject(new Error(detailOf(call.responseText, call.status)));
    call.send(body);
  });
}

/** Resolves to the upload's query string, or to null if the user declines to add a version. */
async function chooseQuery(url) {
  if ("newVersion" in form.dataset) return "";
  const response = await fetch(url).catch(() => null);
  // With no `source`, the server refuses a name that is taken by the time the upload ends.
  if (!response?.ok) return "?require_source=same";
  const question =
    `The graph ${name.value.trim()} exists. A new version replaces the one that serves, ` +
    "unless that is pinned. To keep both models, cancel and change the name.";
  return (await askConfirmation(question, "Add a version")) ? "" : null;
}

onSubmit(form, async () => {
  const files = [...chooser.files];
  if (!files.length) throw new Error("Choose a model first, or drop it here.");
  const body = new FormData();
  const model = modelAmong(files);
  for (const file of files) body.append(file === model ? "model" : "external_data", file);
  const path = `/sessions/${session.value}/graphs/${encodeURIComponent(name.value.trim())}`;
  const url = `${form.dataset.root}/api/v1${path}`;
  const query = await chooseQuery(url);
  if (query === null) return name.select();
  progress.hidden = false;
  try {
    await put(url + query, body);
  } finally {
    progress.hidden = true;
  }
  location.assign(form.dataset.root + path);
});

chooser.addEventListener("change", showChoice);
document.addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  zone.classList.add("over");
});
document.addEventListener("dragleave", () => zone.classList.remove("over"));
document.addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  zone.classList.remove("over");
  chooser.files = event.dataTransfer.files;
  showChoice();
});
