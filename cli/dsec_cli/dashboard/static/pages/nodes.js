import { panel } from "../api.js";
import { windows } from "../controls.js";
import { html } from "../dom.js";
import { memory, number } from "../format.js";
import { badge, card, empty, heading, loaded, table } from "../parts.js";
import { changed, to } from "../route.js";
import { capacityCards, rootOnly } from "./overview.js";

function nodeTable({ nodes }) {
  if (!nodes.length) return empty("No node has joined", html("code", "dsec status"), " says what is wrong.");
  const held = (node) => [
    html("a", { href: to("sandboxes", { node: node.name, state: "live" }) }, number(node.sandboxes)),
    html("span.faint", ` of ${number(node.capacity.sandboxes)}`),
  ];
  return table(
    [
      ["Node", (node) => html("a", { href: changed({ node: node.name }) }, node.name), "name"],
      ["State", (node) => badge(node.state)],
      ["Backends", (node) => node.capacity.backends.map((name) => html("span.chip", name))],
      ["Sandboxes", held, "number"],
      ["CPUs", (node) => number(node.capacity.cpus), "number"],
      ["Memory", (node) => memory(node.capacity.memory_mb), "number"],
      ["Disk", (node) => memory(node.capacity.disk_mb), "number"],
      ["Overcommit", ({ capacity }) => (capacity.overcommit ? `${number(capacity.overcommit)}×` : "by use"), "number"],
    ],
    nodes,
  );
}

export function nodes(view) {
  const [status, capacity] = [panel("status"), panel("capacity", { window: view.window, node: view.node })];
  const chosen = status.data?.nodes.filter((node) => !view.node || node.name === view.node);
  const all = view.node && html("a.aside", { href: to("nodes") }, "Chart all nodes");
  return [
    heading(view.node ? `Node ${view.node}` : "Nodes", windows(view)),
    html("div.columns", status.data?.root === false ? rootOnly() : capacityCards(capacity, chosen)),
    card("Now", all, loaded(status, nodeTable)),
  ];
}
