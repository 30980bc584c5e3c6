// A list of sandboxes: all of them, or those of a job or a node.

import { panel } from "../api.js";
import { choices, field, pager } from "../controls.js";
import { html } from "../dom.js";
import { ago, duration, memory, number } from "../format.js";
import { card, chips, earlier, empty, heading, jobLink, loaded, rewardOf, sandboxLink, stateOf, table } from "../parts.js";
import { narrowed, to, toSandbox } from "../route.js";
import { jobPage } from "./jobs.js";

const STATES = { "": "All", live: "Live", waiting: "Waiting", paused: "Paused", ended: "Ended", failed: "Failed", graders: "Graders" };
const PURPOSES = new Map(Object.entries({ baseline: "baseline", files: "copy", first_start: "first start" }));

/** A column's title that sorts by it, and then reverses the order. */
function sorter(title, sort, view) {
  const isChosen = (view.sort ?? "newest") === sort;
  const href = narrowed({ sort, ascending: isChosen ? !view.ascending : sort === "reward" });
  return html("a.sorter", { href, "data-order": isChosen && (view.ascending ? "ascending" : "descending") }, title);
}

const described = ({ labels, image }) => [
  chips(labels, (label) => narrowed({ label })),
  !image.startsWith("sha256:") && html("span.faint", " ", image),
];

const columns = (view) =>
  [
    ["Sandbox", sandboxLink, "name"],
    [sorter("Reward", "reward", view), rewardOf],
    ["State", stateOf],
    !view.job && ["Job", ({ job }) => job && jobLink(job), "name short"],
    ["Labels and image", described, "name fill"],
    [sorter("Requested", "newest", view), (row) => ago(row.requested_at), "number"],
    [sorter("Lived", "seconds", view), (row) => duration(row.seconds), "number"],
    [sorter("CPU time", "cpu_seconds", view), (row) => duration(row.cpu_seconds), "number"],
    [sorter("Peak memory", "peak_memory_mb", view), (row) => memory(row.peak_memory_mb), "number"],
  ].filter(Boolean);

/** The line under a row: its graders, what they found, and where it comes from. */
function relatives(row) {
  const { graders, reason, graded, forked_from: parent } = row;
  const grader = ({ id, serial, purpose, service, failed }) =>
    html("a", { href: toSandbox({ id, serial }), title: id }, PURPOSES.get(purpose) ?? "grader", service && ` (${service})`, failed && ", failed");
  const parts = [
    graded && html("span", "grader of ", sandboxLink(earlier(graded, row))),
    parent && html("span", "fork of ", sandboxLink(earlier(parent, row))),
    ...(graders ?? []).map(grader),
    reason && html("span", { title: reason }, reason),
  ].filter(Boolean);
  return parts.length > 0 && parts;
}

function list(data, view) {
  if (!data.rows.length) {
    const isFiltered = view.label || view.reward || view.state || view.page;
    const all = html("a", { href: to("sandboxes", { job: view.job, node: view.node }) }, "Show all");
    return isFiltered ? empty("No sandbox matches", all) : empty("No sandboxes here", "They appear as soon as they are requested.");
  }
  const page = Number(view.page ?? 1);
  return [
    table(columns(view), data.rows, (row) => row.serial, relatives),
    pager({ ...data, page }, (next) => ({ newest: next > 1 && (view.newest ?? data.newest) })),
  ];
}

function listing(view) {
  const { job, node, state, label, reward, sort, ascending, page, newest } = view;
  const answer = panel("sandboxes", { job, node, state, label, reward, sort, ascending, page, newest });
  const filters = [
    field("Reward", reward, (value) => narrowed({ reward: value }), { placeholder: "Reward: 0, <1, none, fallback" }),
    field("Label", label, (value) => narrowed({ label: value }), { placeholder: "Label: task=name" }),
    html("span.grow"),
    choices("State", "state", STATES, state),
  ];
  return card(answer.data ? `${number(answer.data.count)} found` : "Sandboxes", filters, loaded(answer, (data) => list(data, view)));
}

export function sandboxes(view) {
  // No id has an equals sign, so that is a label.
  const target = (text) => (text.includes("=") ? narrowed({ label: text }) : toSandbox({ id: text }));
  const finder = field("Go to an id", "", target, { required: true });
  if (view.job) return jobPage(view.job, () => listing(view), finder);
  return [heading(view.node ? `Sandboxes on ${view.node}` : "Sandboxes", finder), listing(view)];
}
