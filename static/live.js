// Keeps each element that has an id and data-live up to date.
//
// The attribute's value is the address to ask, by default the page's own. If the element's
// data-epoch has changed there, more than the element is stale, and the page is loaded again.

import { live, parsePage } from "./common.js";

const INTERVAL_MS = 1000;
const FOCUSABLE = "a, button, summary, [tabindex]";

function isInUse(part) {
  const selection = getSelection();
  const selected = !selection.isCollapsed && part.contains(selection.anchorNode);
  return selected || part.querySelector("[aria-busy], a:active, button:active");
}

function replace(part, fresh) {
  if (part.dataset.epoch !== fresh.dataset.epoch) return location.reload();
  if (part.isEqualNode(fresh) || isInUse(part)) return;
  const focused = [...part.querySelectorAll(FOCUSABLE)].indexOf(document.activeElement);
  const scrolls = [...part.querySelectorAll(".table")].map((t) => [t.scrollLeft, t.scrollTop]);
  part.replaceWith(fresh);
  fresh.querySelectorAll(".table").forEach((table, n) => table.scrollTo(...(scrolls[n] ?? [0, 0])));
  fresh.querySelectorAll(FOCUSABLE)[focused]?.focus({ preventScroll: true });
}

async function refresh() {
  const parts = [...document.querySelectorAll("[data-live]")];
  for (const address of new Set(parts.map((part) => part.dataset.live))) {
    const response = await fetch(address || location.href).catch(() => null);
    document.getElementById("offline").hidden = response !== null;
    if (response?.status === 404 || response?.status === 401) return location.reload();
    if (!response?.ok) continue;
    const page = parsePage(await response.text());
    for (const part of parts.filter((each) => each.dataset.live === address)) {
      const fresh = page.getElementById(part.id);
      if (fresh) replace(part, fresh);
    }
  }
}

async function keepRefreshing() {
  try {
    if (!document.hidden && !live.resting) await (live.refreshed = refresh());
  } finally {
    setTimeout(keepRefreshing, INTERVAL_MS);
  }
}

addEventListener("pageshow", () => (live.resting = false));
setTimeout(keepRefreshing, INTERVAL_MS);
