import { html } from "../dom.js";
import { ago, duration, number } from "../format.js";
import { card, empty, heading, loaded, stacked, table, windows } from "../parts.js";
import { WINDOWS, to } from "../route.js";

export const panels = ({ window }) => ({ jobs: { window } });

const count = (value, tone) => html("span.count", { "data-tone": value ? tone : "none" }, number(value));

const states = ({ ended, failed, running, paused, waiting }) =>
  stacked(Object.entries({ done: ended - failed, bad: failed, good: running, rest: paused, warn: waiting }));

const name = ({ job }) =>
  job === null ? html("span.faint", "no job") : html("a", { href: to("sandboxes", { job }), title: job }, job);

export function jobTable(jobs) {
  if (!jobs.length) {
    return empty("No sandboxes in this window", "Start one: ", html("code", "dsec run busybox --job first -- true"));
  }
  return table(
    [
      ["Job", name, "name"],
      ["Sandboxes", (job) => number(job.sandboxes), "number"],
      ["States", states, "wide"],
      ["Running", (job) => count(job.running, "good"), "number"],
      ["Paused", (job) => count(job.paused, "rest"), "number"],
      ["Waiting", (job) => count(job.waiting, "warn"), "number"],
      ["Failed", (job) => count(job.failed, "bad"), "number"],
      ["CPU time", (job) => duration(job.cpu_seconds), "number"],
      ["Mean reward", (job) => number(job.reward), "number"],
      ["Last request", (job) => ago(job.last_at), "number"],
    ],
    jobs,
    ({ job }) => job ?? "",
  );
}

export function draw({ jobs }, view) {
  const cut = jobs.data?.more && html("span.aside", `The first ${jobs.data.rows.length}. SQL has all.`);
  return [
    heading("Jobs", windows(view)),
    card(`Sandboxes that were alive in the last ${WINDOWS[view.window]}`, cut, loaded(jobs, ({ rows }) => jobTable(rows))),
  ];
}
