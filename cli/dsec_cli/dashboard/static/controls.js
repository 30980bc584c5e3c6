// What the reader operates: choices, fields, pagers and disclosures.

import { html } from "./dom.js";
import { number } from "./format.js";
import { WINDOWS, changed, narrowed } from "./route.js";

/** Links that each set `name` in the address. */
export function choices(label, name, options, chosen = "") {
  const link = ([value, text]) => html("a", { href: narrowed({ [name]: value }), "aria-current": value === chosen && "true" }, text);
  return html("nav.choices", { "aria-label": label }, Object.entries(options).map(link));
}

export const windows = (view) => choices("Window of time", "window", WINDOWS, view.window);

/** An input that leads to the address `target(text)` on Enter. */
export function field(label, value, target, attributes) {
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = target(event.target.elements[0].value.trim());
  };
  const input = html("input", { type: "search", value: value ?? "", placeholder: label, "aria-label": label, ...attributes });
  return html("form", { onsubmit }, input);
}

/** The controls that lead from `page` to its neighbours and to the ends. */
function moves(page, pages, control) {
  const move = (text, target) => (target === page || target < 1 || target > pages ? html("span.button.off", text) : control(text, target));
  return [move("First", 1), move("Previous", page - 1), move("Next", page + 1), move("Last", pages)];
}

/** Pages that the address holds. `also(page)` gives further changes to it. */
export function pager({ page, size, count }, also = () => ({})) {
  const pages = Math.ceil(count / size);
  const link = (text, target) => html("a.button", { href: changed({ ...also(target), page: target }) }, text);
  const range = `${number((page - 1) * size + 1)} to ${number(Math.min(page * size, count))} of ${number(count)}`;
  return pages > 1 && html("nav.paging", { "aria-label": "Paging" }, html("span.aside", page <= pages && range), moves(page, pages, link));
}

/** Pages within a step. If their number is not known, `pages` is the highest that is. */
export function localPager(page, pages, setPage, { isKnown = true } = {}) {
  const button = (text, target) => html("button", { onclick: () => setPage(target) }, text);
  const controls = moves(page, pages, button).slice(0, isKnown ? 4 : 3);
  return pages > 1 && html("span.parts", html("span.aside", `part ${page}`, isKnown && ` of ${pages}`), controls);
}

/** A `details` element whose `body()` is drawn, and so loaded, only while it is open. */
export function disclosure(selector, [open, setOpen], summary, body) {
  const onclick = (event) => {
    event.preventDefault();
    if (getSelection().isCollapsed || !event.currentTarget.contains(getSelection().anchorNode)) setOpen(!open);
  };
  return html(selector, { open }, html("summary.line", { onclick }, summary), open && html("div.body", body()));
}
