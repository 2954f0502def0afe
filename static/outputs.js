// Shows a run's outputs: each one's shape, its range, its largest values and its first ones.

import { element } from "./common.js";

const SHOWN_CHARACTERS = 4000;
const RANKED_FROM = 10;
const RANKED = 5;

/** An integer too large for a JavaScript number keeps its digits. */
function exactly(_, value, context) {
  const rounded = typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source);
  return rounded ? JSON.rawJSON(context.source) : value;
}

function shapeOf(value) {
  return Array.isArray(value) ? [value.length, ...(value.length ? shapeOf(value[0]) : [])] : [];
}

function facts(value, shape) {
  const all = [value].flat(Infinity);
  const numbers = all.filter((item) => typeof item === "number");
  if (numbers.length < 2) return [];
  const short = (number) => Number(number.toPrecision(5));
  const [low, high] = [Math.min, Math.max].map((pick) => numbers.reduce((a, b) => pick(a, b)));
  const mean = numbers.reduce((a, b) => a + b) / numbers.length;
  const others = all.length - numbers.length;
  const lines = [`From ${short(low)} to ${short(high)}, mean ${short(mean)}${others ? `, without ${others} others` : ""}`];
  if (!others && numbers.length >= RANKED_FROM && numbers.length === shape.at(-1)) {
    const best = [...numbers.keys()].sort((a, b) => numbers[b] - numbers[a]).slice(0, RANKED);
    lines.push(`Largest: ${best.map((index) => `[${index}] ${short(numbers[index])}`).join(", ")}`);
  }
  return lines.map((line) => element("div", { className: "muted" }, line));
}

function output([name, value]) {
  const shape = shapeOf(value);
  const text = JSON.stringify(value).replace(/"(?:\\.|[^"\\])*"|,/g, (token) => (token === "," ? ", " : token));
  const cut = text.length > SHOWN_CHARACTERS ? `${text.slice(0, SHOWN_CHARACTERS)} …` : text;
  return element(
    "div",
    { className: "output" },
    element("h3", {}, name, element("code", {}, `[${shape.join(", ")}]`)),
    ...facts(value, shape),
    element("pre", { className: "wrap", tabIndex: 0 }, cut),
  );
}

export function showOutputs(place, text, milliseconds) {
  const { outputs } = JSON.parse(text, /[[,:]-?\d{16,}[,\]}]/.test(text) ? exactly : undefined);
  const file = { href: URL.createObjectURL(new Blob([text])), download: "outputs.json" };
  const footer = element(
    "p",
    { className: "muted" },
    `Answered in ${milliseconds.toFixed(1)} ms, as the browser saw it. `,
    element("a", file, "Download"),
  );
  place.replaceChildren(element("div", { className: "card" }, ...Object.entries(outputs).map(output)), footer);
}
