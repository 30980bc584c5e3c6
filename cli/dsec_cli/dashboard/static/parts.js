// What the pages are made of.

import { html, svg } from "./dom.js";
import { NONE, words } from "./format.js";
import { WINDOWS, changed } from "./route.js";

const TONES = { running: "good", up: "good", paused: "rest", ended: "", lost: "bad" };

export const heading = (title, ...controls) => html("div.heading", html("h1", title), controls);

export const card = (title, aside, ...content) =>
  html("section.card", html("div.title", html("h2", title), aside), content);

export const empty = (title, ...advice) => html("div.empty", html("strong", title), html("p", advice));

export const problem = (error) => error && html("p.problem", { role: "alert" }, error.message);

/** A panel's content once it has come. If it cannot be renewed, the old one stays, and says so. */
export function loaded({ data, error }, draw) {
  const waiting = !error && html("div.loading", { "aria-busy": true });
  return html("div.panel", html("div", problem(error)), data === undefined ? waiting : draw(data));
}

export const tile = (label, value, note, tone) =>
  html("div.tile", { "data-tone": tone }, html("span", label), html("strong", value), html("small", note));

export const badge = (state, tone = TONES[state] ?? "warn") => html("span.badge", { "data-tone": tone }, words(state));

export const stateOf = (sandbox) =>
  sandbox.end_reason ? badge(sandbox.end_reason, sandbox.failed ? "bad" : "") : badge(sandbox.state);

export const chips = (labels) =>
  Object.entries(labels).map(([name, value]) => html("span.chip", html("span", name), " ", value));

/** Links that each set `name` in the address. */
export function choices(label, name, options, chosen = "") {
  const link = ([value, text]) =>
    html("a", { href: changed({ [name]: value, before: null }), "aria-current": value === chosen && "true" }, text);
  return html("nav.choices", { "aria-label": label }, Object.entries(options).map(link));
}

export const windows = (view) => choices("Window of time", "window", WINDOWS, view.window);

/** A bar of `parts`, each `{tone, from, size}` as shares of its width. */
export function bar(parts, selector = "svg.bar") {
  const share = (value) => `${100 * Math.max(0, Math.min(1, value || 0))}%`;
  const rect = ({ tone, from, size }) =>
    svg("rect", { "data-tone": tone, x: share(from), width: share(size), height: "100%" });
  return svg(selector, { "aria-hidden": true }, parts.map(rect));
}

/** A full bar, shared among `parts`, each `[tone, amount]`. */
export function stacked(parts, selector) {
  const total = parts.reduce((sum, [, amount]) => sum + amount, 0);
  let end = 0;
  const placed = ([tone, amount]) => ({ tone, from: ((end += amount) - amount) / total, size: amount / total });
  return bar(parts.map(placed), selector);
}

/** `columns` are `[title, cell(row), class]`. The class `number` aligns right. `key` names a row. */
export function table(columns, rows, key) {
  const head = columns.map(([title, , kind]) => html("th", { scope: "col", class: kind }, title));
  const cells = (row) => columns.map(([, cell, kind]) => html("td", { class: kind }, cell(row) ?? NONE));
  const body = rows.map((row) => html("tr", { "data-key": key?.(row) }, cells(row)));
  return html("div.scroll", html("table", html("thead", html("tr", head)), html("tbody", body)));
}
