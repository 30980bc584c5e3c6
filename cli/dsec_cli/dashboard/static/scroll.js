// The reader's place on a page. The browser cannot restore it, as the content comes later.

const places = new Map(); // by entry of the browser's history
let entry;
let wanted; // where to scroll once the page has loaded: a position, or "target"

history.scrollRestoration = "manual";

/** Call before a page is drawn. If the reader has moved to another address, note the place left. */
export function arrive(isNewPage) {
  if (!history.state) history.replaceState(Math.random(), "");
  if (history.state === entry) return;
  places.set(entry, scrollY);
  entry = history.state;
  wanted = places.get(entry) ?? "target";
  if (isNewPage) scrollTo(0, 0);
}

/** Call after it is drawn. Go back to the place, or to the element that the address points at. */
export function settle() {
  if (wanted === undefined) return;
  if (wanted === "target") document.querySelector("[data-target]")?.scrollIntoView();
  else scrollTo(0, wanted);
  if (!document.querySelector(".loading")) wanted = undefined;
}
