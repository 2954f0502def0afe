// Pans, zooms and searches the picture of a compiled graph, and shows the chosen task beside it.

import { parsePage, request, toast } from "./common.js";

const READABLE_SCALE = 0.4;
const STARTING_SCALE = 0.8;
const LARGEST_SCALE = 2.5;
const MARGIN = 24;
const CLICK_PIXELS = 4;

const picture = document.getElementById("picture");
const scene = picture.firstElementChild;
const panel = document.getElementById("task");
const search = document.getElementById("search");
const boxes = [...scene.querySelectorAll("[data-task]")];
const whole = scene.getBBox();
const view = { x: 0, y: 0, scale: 1 };
const pointers = new Map();
let chosen, found = [], dragged = 0, drawing = false;

function draw() {
  if (drawing) return;
  drawing = true;
  requestAnimationFrame(() => {
    drawing = false;
    scene.setAttribute("transform", `translate(${view.x} ${view.y}) scale(${view.scale})`);
    picture.classList.toggle("distant", view.scale < READABLE_SCALE);
  });
}

function fittingScale() {
  const across = (picture.clientWidth - 2 * MARGIN) / whole.width;
  return Math.min(across, (picture.clientHeight - 2 * MARGIN) / whole.height, 1.2);
}

function centre(area, scale) {
  view.scale = scale;
  view.x = picture.clientWidth / 2 - (area.x + area.width / 2) * scale;
  view.y = picture.clientHeight / 2 - (area.y + area.height / 2) * scale;
  draw();
}

function zoom(factor, x = picture.clientWidth / 2, y = picture.clientHeight / 2) {
  const scale = Math.min(Math.max(view.scale * factor, fittingScale() / 2), LARGEST_SCALE);
  view.x = x - ((x - view.x) * scale) / view.scale;
  view.y = y - ((y - view.y) * scale) / view.scale;
  view.scale = scale;
  draw();
}

function zoomAt(factor, clientX, clientY) {
  const frame = picture.getBoundingClientRect();
  zoom(factor, clientX - frame.left, clientY - frame.top);
}

function pan(x, y) {
  view.x += x;
  view.y += y;
  draw();
}

async function choose(box, bringNear = true) {
  if (!box) return;
  const task = box.dataset.task;
  chosen?.classList.remove("chosen");
  (chosen = box).classList.add("chosen");
  for (const edge of scene.querySelectorAll("path")) {
    edge.classList.toggle("near-chosen", edge.dataset.ends.split(" ").includes(task));
  }
  if (bringNear || view.scale < READABLE_SCALE) centre(box.getBBox(), Math.max(view.scale, 0.9));
  history.replaceState(null, "", `#task-${task}`);
  try {
    const html = await (await request(picture.dataset.tasks + task)).text();
    if (chosen === box) panel.replaceChildren(...parsePage(html).body.childNodes);
  } catch (error) {
    toast(error.message);
  }
}

function step(among, by) {
  const at = among.indexOf(chosen);
  choose(among.at(at < 0 ? 0 : (at + by) % among.length));
}

picture.addEventListener("wheel", (event) => {
  event.preventDefault();
  const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
  zoomAt(Math.exp(-pixels * (event.ctrlKey ? 0.01 : 0.002)), event.clientX, event.clientY);
}, { passive: false });

picture.addEventListener("pointerdown", (event) => {
  pointers.set(event.pointerId, event);
  dragged = 0;
});
addEventListener("pointermove", (event) => {
  const before = pointers.get(event.pointerId);
  if (!before) return;
  const other = [...pointers.values()].find((each) => each !== before);
  const apart = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);
  if (other) zoomAt(apart(event, other) / (apart(before, other) || 1), other.clientX, other.clientY);
  else pan(event.clientX - before.clientX, event.clientY - before.clientY);
  dragged += apart(event, before);
  pointers.set(event.pointerId, event);
});
for (const type of ["pointerup", "pointercancel"]) {
  addEventListener(type, (event) => pointers.delete(event.pointerId));
}
picture.addEventListener("click", (event) => {
  if (dragged < CLICK_PIXELS) choose(event.target.closest("[data-task]"), false);
});

const commands = {
  ArrowDown: () => step(boxes, 1),
  ArrowUp: () => step(boxes, -1),
  ArrowLeft: () => pan(120, 0),
  ArrowRight: () => pan(-120, 0),
  "+": () => zoom(1.4),
  "=": () => zoom(1.4),
  "-": () => zoom(1 / 1.4),
  0: () => centre(whole, fittingScale()),
};
picture.addEventListener("keydown", (event) => {
  if (!commands[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  commands[event.key]();
});
for (const button of document.querySelectorAll("[data-key]")) {
  button.addEventListener("click", commands[button.dataset.key]);
}

search.addEventListener("input", () => {
  const wanted = search.value.trim().toLowerCase();
  const matches = (box) => box.querySelector("title").textContent.toLowerCase().includes(wanted);
  for (const box of found) box.classList.remove("found");
  found = wanted ? boxes.filter(matches) : [];
  for (const box of found) box.classList.add("found");
  if (found.length && view.scale >= READABLE_SCALE) centre(found[0].getBBox(), view.scale);
  picture.classList.toggle("searching", wanted !== "");
  document.getElementById("found").textContent = wanted && `${found.length} found; Enter goes to the next`;
});
search.addEventListener("keydown", (event) => {
  if (event.key === "Enter") step(found, event.shiftKey ? -1 : 1);
});

const followAddress = () => choose(boxes.find((box) => location.hash === `#task-${box.dataset.task}`));
addEventListener("hashchange", followAddress);
commands[0]();
if (view.scale < STARTING_SCALE) {
  Object.assign(view, { scale: STARTING_SCALE, x: MARGIN - whole.x * STARTING_SCALE, y: MARGIN });
}
followAddress();
