// The form that runs a graph: builds the request, and shows it as a curl command.

import { element, onSubmit, request } from "./common.js";
import { showOutputs } from "./outputs.js";

const INLINE_CHARACTERS = 600;
const MOST_ELEMENTS = 1 << 24;

const form = document.getElementById("try");
const address = new URL(form.dataset.address, location.href).href;
const inputs = [...form.querySelectorAll(".input")];
const download = document.getElementById("request-file");
const part = (input, name) => input.querySelector(`[data-part=${name}]`);
const sourceOf = (input) => part(input, "source").value;
const quoted = (text) => `'${text.replaceAll("'", `'\\''`)}'`;

function shapeOf(input) {
  const shape = part(input, "shape").value.split(/[\s,x[\]]+/).filter(Boolean).map(Number);
  const count = shape.reduce((product, size) => product * size, 1);
  if (!shape.every((size) => Number.isInteger(size) && size >= 0) || count > MOST_ELEMENTS) {
    throw new Error(`The shape of ${input.dataset.name} must be whole numbers, with a product of at most ${MOST_ELEMENTS}.`);
  }
  return [shape, count];
}

function filler(source, dtype) {
  const bit = source === "random" ? () => Math.round(Math.random()) : () => Number(source === "ones");
  if (dtype === "bool") return () => bit() === 1;
  if (source !== "random") return bit;
  if (dtype.includes("float")) return () => Math.round(Math.random() * 2000 - 1000) / 1000;
  return dtype === "uint8" ? () => Math.floor(Math.random() * 256) : bit;
}

/** Typed values go as they were typed, since parsing them here would round large integers. */
function valuesOf(input) {
  if (sourceOf(input) === "typed") return part(input, "values").value.trim() || "null";
  const [shape, length] = shapeOf(input);
  const data = Array.from({ length }, filler(sourceOf(input), input.dataset.dtype));
  return JSON.stringify({ shape, data });
}

function build() {
  const sent = inputs.filter((input) => sourceOf(input) !== "default");
  const isImage = (input) => sourceOf(input) === "image";
  const tensors = sent.filter((input) => !isImage(input)).map((input) => [input.dataset.name, valuesOf(input)]);
  const pairs = tensors.map(([name, values]) => `${JSON.stringify(name)}: ${values}`);
  const sequence = form.elements.sequence?.value.trim();
  const query = sequence ? `?${new URLSearchParams({ sequence_id: sequence, sequence_start: form.elements.start.checked })}` : "";
  const images = sent.filter(isImage).map((input) => [input.dataset.name, part(input, "image").files[0]]);
  return { url: address + query, json: `{"inputs": {${pairs.join(", ")}}}`, tensors, images };
}

function showCommand({ url, json, tensors, images }) {
  const inline = images.length > 0 || json.length <= INLINE_CHARACTERS;
  const words = [`curl ${quoted(url)}`];
  if ("token" in form.dataset) words.push('-H "Authorization: Bearer $GRAPHKILN_TOKEN"');
  for (const [name, file] of images) {
    words.push(`-F ${quoted(`${name}=@${JSON.stringify(file?.name ?? "photo.jpg")}`)}`);
  }
  if (!images.length) words.push(inline ? `-d ${quoted(json)}` : "-d @request.json");
  else words.push(...tensors.map((pair) => `--form-string ${quoted(pair.join("="))}`));
  document.getElementById("curl").textContent = words.join(" \\\n  ");
  download.hidden = inline;
  URL.revokeObjectURL(download.href);
  download.href = URL.createObjectURL(new Blob([json]));
}

function bodyOf({ json, tensors, images }) {
  if (!images.length) return json;
  const body = new FormData();
  for (const [name, file] of images) {
    if (!file) throw new Error(`Choose an image for ${name}.`);
    body.append(name, file);
  }
  for (const pair of tensors) body.append(...pair);
  return body;
}

let prepared;

function update() {
  for (const input of inputs) {
    for (const field of input.querySelectorAll("[data-for]")) {
      field.hidden = !field.dataset.for.split(" ").includes(sourceOf(input));
    }
  }
  try {
    showCommand((prepared = build()));
  } catch {
    prepared = null; // Running reports it.
  }
}

form.addEventListener("input", (event) => {
  const file = event.target.files?.[0];
  if (file) {
    const preview = element("img", { src: URL.createObjectURL(file), alt: "The chosen image" });
    part(event.target.closest(".input"), "preview").replaceChildren(preview);
  }
  update();
});

onSubmit(form, async () => {
  const run = prepared ?? build();
  const body = bodyOf(run);
  const started = performance.now();
  const response = await request(run.url, { method: "POST", body, headers: { accept: "application/json" } });
  showOutputs(document.getElementById("result"), await response.text(), performance.now() - started);
});

update();
