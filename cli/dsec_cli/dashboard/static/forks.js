// The tree of forks around a sandbox.

import { html } from "./dom.js";
import { number, plural } from "./format.js";
import { card, rewardOf, sandboxLink, stateOf } from "./parts.js";
import { toComparison, toSandbox } from "./route.js";

export function forks({ data }, current) {
  if (!(data?.count > 1)) return null;
  const children = Map.groupBy(data.rows, (row) => row.parent);
  const branch = (row, parent) => {
    const isCurrent = row.serial === current.serial;
    const line = html(
      "div.fork",
      { "aria-current": isCurrent && "true" },
      parent && html("a.aside", { href: toSandbox(parent, row.step) }, `step ${row.step}`),
      isCurrent ? html("b.id", row.id) : sandboxLink(row),
      row.end_reason !== "stopped" && stateOf(row),
      row.reward !== null && rewardOf(row),
      row.best && html("a.chip", { href: toSandbox(row, row.best.step) }, html("span", "best "), rewardOf(row.best), ` at step ${row.best.step}`),
      html("span.aside.reason", row.reason),
      !isCurrent && html("a", { href: toComparison(current, row) }, "Compare"),
    );
    return html("li", { "data-key": row.serial }, line, below(row));
  };
  const below = (row) => children.has(row.serial) && html("ul", children.get(row.serial).map((child) => branch(child, row)));
  const cut = data.count > data.rows.length ? `${number(data.rows.length)} of ` : "";
  return card("Forks", html("span.aside", cut + plural(data.count, "sandbox", "sandboxes")), html("ul.tree", branch(children.get(null)[0])));
}
