// What the pages are made of.

import { html, svg } from "./dom.js";
import { NONE, number, reward, words } from "./format.js";
import { to, toSandbox } from "./route.js";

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

export const count = (value, tone) => html("span.count", { "data-tone": value ? tone : "none" }, number(value));

export const sandboxLink = (sandbox) => html("a.id", { href: toSandbox(sandbox) }, sandbox.id);
/** The sandbox that had `id` when `sandbox` was requested, such as its parent. */
export const earlier = (id, sandbox) => ({ id, serial: sandbox.serial - 1 });
export const jobLink = (job) => html("a", { href: to("sandboxes", { job }), title: job }, job);

export function rewardTone({ reward, fallback }) {
  if (reward === null) return "done";
  return fallback ? "warn" : reward >= 1 ? "good" : reward > 0 ? "rest" : "bad";
}

/** A sandbox's reward. A fallback is marked, as no test gave it. */
export const rewardOf = (row) =>
  row.reward === null
    ? null
    : [html("span.score", { "data-tone": rewardTone(row), title: row.reward }, reward(row.reward)), row.fallback && badge("fallback", "warn")];

/** Names with their values, but for dsec's own labels. With `link`, each leads to `link("NAME=VALUE")`. */
export const chips = (labels, link) =>
  Object.entries(labels)
    .filter(([name]) => !name.startsWith("dsec."))
    .map(([name, value]) => html(link ? "a.chip" : "span.chip", { href: link?.(`${name}=${value}`) }, html("span", name), " ", String(value)));

/** A text in a frame, such as a command's output. */
export const section = (title, aside, content) =>
  html("section.text", html("div.label", html("b", title), aside), content);

/** A bar that is shared among `parts`, each `[tone, amount]`. */
export function stacked(parts) {
  const total = parts.reduce((sum, [, amount]) => sum + amount, 0);
  const share = (amount) => `${(100 * amount) / total || 0}%`;
  let end = 0;
  const rect = ([tone, amount]) =>
    svg("rect", { "data-tone": tone, x: share((end += amount) - amount), width: share(amount), height: "100%" });
  return svg("svg.bar", { "aria-hidden": true }, parts.map(rect));
}

/**
 * `columns` are `[title, cell(row), class]`. The class `number` aligns right. `key` names a row, and
 * `under` may give it a second line.
 */
export function table(columns, rows, key, under) {
  const head = columns.map(([title, , kind]) => html("th", { scope: "col", class: kind }, title));
  const lines = (row) => {
    const cells = columns.map(([, cell, kind]) => html("td", { class: kind }, cell(row) ?? NONE));
    const more = under?.(row);
    return [
      html("tr", { "data-key": key?.(row) }, cells),
      more && html("tr.under", { "data-key": `under ${key(row)}` }, html("td", { colspan: columns.length }, more)),
    ];
  };
  return html("div.scroll", html("table", html("thead", html("tr", head)), html("tbody", rows.map(lines))));
}
