// Shows a JSON document as a tree. A branch is built when it is opened, so size does not matter.

import { element, request } from "./common.js";

const PAGE = 100;
const SEARCH_DELAY_MS = 150;

const place = document.getElementById("tree");
const search = document.getElementById("search");
const isBranch = (value) => value !== null && typeof value === "object";

function marked(text, wanted) {
  const at = wanted ? text.toLowerCase().indexOf(wanted) : -1;
  if (at < 0) return [text];
  const end = at + wanted.length;
  return [text.slice(0, at), element("mark", {}, text.slice(at, end)), text.slice(end)];
}

function hits(key, value, wanted) {
  const named = typeof key === "string" && key.toLowerCase().includes(wanted);
  if (!isBranch(value)) return Number(named || String(value).toLowerCase().includes(wanted));
  return entries(value).reduce((sum, entry) => sum + hits(...entry, wanted), Number(named));
}

function entries(value) {
  return Array.isArray(value) ? [...value.entries()] : Object.entries(value);
}

function preview(value) {
  if (Array.isArray(value)) return `[${value.length}]`;
  const title = value.label ?? value.name ?? value.condition ?? value.kind;
  return title ? `{ ${title} }` : `{${Object.keys(value).length}}`;
}

/** While searching, a list shows only its items that match; an object keeps all its fields. */
function children(value, wanted, depth) {
  const all = entries(value);
  const matching = wanted ? all.filter((entry) => hits(...entry, wanted)) : all;
  const rest = matching.length && (Array.isArray(value) || !depth) ? matching : all;
  const list = element("div");
  const more = element("button", { className: "quiet" });
  function extend() {
    more.before(...rest.splice(0, PAGE).map((entry) => row(...entry, wanted, depth)));
    more.textContent = `${rest.length} more`;
    more.hidden = !rest.length;
  }
  more.addEventListener("click", extend);
  list.append(more);
  extend();
  return list;
}

function row(key, value, wanted, depth) {
  const label = element("span", { className: "key" }, ...marked(`${key}: `, wanted));
  if (!isBranch(value) || !entries(value).length) {
    const isText = typeof value === "string";
    const text = marked(isText ? `"${value}"` : JSON.stringify(value), wanted);
    const shown = element("span", { className: isText ? "string" : "other" }, ...text);
    return element("div", { className: "leaf" }, label, shown);
  }
  const hint = element("span", { className: "muted" }, preview(value));
  const branch = element("details", {}, element("summary", {}, label, hint));
  branch.addEventListener("toggle", () => branch.append(children(value, wanted, depth + 1)), { once: true });
  branch.open = wanted !== "" && hits(null, value, wanted) > 0;
  return branch;
}

function show(dump) {
  const wanted = search.value.trim().toLowerCase();
  const count = wanted ? hits(null, dump, wanted) : null;
  document.getElementById("found").textContent = wanted && `${count} found`;
  place.replaceChildren(count === 0 ? "Nothing in the dump matches." : children(dump, wanted, 0));
}

try {
  const text = await (await request(place.dataset.source)).text();
  const dump = Object.fromEntries(Object.entries(JSON.parse(text)).filter(([, part]) => part));
  // The download is this very dump: asking again would profile again.
  document.getElementById("download").href = URL.createObjectURL(new Blob([text]));
  let timer;
  search.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(show, SEARCH_DELAY_MS, dump);
  });
  show(dump);
} catch (error) {
  place.replaceChildren(element("span", { className: "error" }, error.message));
}
