// The latest sandboxes: all of them, or those of a job or a node.

import { html } from "../dom.js";
import { ago, duration, memory, number } from "../format.js";
import { card, chips, choices, empty, heading, loaded, stateOf, table } from "../parts.js";
import { changed, to } from "../route.js";
import { counts } from "./overview.js";

const STATES = { "": "All", live: "Live", waiting: "Waiting", paused: "Paused", ended: "Ended", failed: "Failed" };

export const panels = ({ job, node, state, before }) => ({
  sandboxes: { job, node, state, before },
  ...(job && { totals: { job } }),
});

const COLUMNS = [
  ["Sandbox", ({ id }) => html("a.id", { href: to("sandbox", { id }) }, id), "name"],
  ["State", stateOf],
  ["Job", ({ job }) => job && html("a", { href: to("sandboxes", { job }), title: job }, job), "name"],
  ["Image", (row) => row.image, "name"],
  ["Labels", (row) => chips(row.labels), "name"],
  ["Requested", (row) => ago(row.requested_at), "number"],
  ["Start", (row) => duration(row.start_seconds), "number"],
  ["Lived", (row) => duration(row.seconds), "number"],
  ["CPU time", (row) => duration(row.cpu_seconds), "number"],
  ["Peak memory", (row) => memory(row.peak_memory_mb), "number"],
  ["Reward", (row) => number(row.reward), "number"],
];

function finder() {
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = to("sandbox", { id: event.target.elements.sandbox.value.trim() });
  };
  const field = { name: "sandbox", type: "search", required: true, placeholder: "Go to an id", "aria-label": "Go to an id" };
  return html("form", { role: "search", onsubmit }, html("input", field));
}

function list({ rows, more }, view) {
  if (!rows.length) return empty("No sandboxes here", "They appear as soon as they are requested.");
  return [
    table(COLUMNS.filter(([title]) => !(view.job && title === "Job")), rows, (row) => row.serial),
    html(
      "div.paging",
      view.before && html("a.button", { href: changed({ before: null }) }, "Newest"),
      more && html("a.button", { href: changed({ before: rows.at(-1).serial }) }, "Older"),
    ),
  ];
}

export function draw({ sandboxes, totals }, view) {
  const title = view.job ? `Job ${view.job}` : view.node ? `Sandboxes on ${view.node}` : "Sandboxes";
  return [
    heading(title, finder()),
    totals && counts(totals, "since the job began"),
    card("Newest first", choices("State", "state", STATES, view.state), loaded(sandboxes, (data) => list(data, view))),
  ];
}
