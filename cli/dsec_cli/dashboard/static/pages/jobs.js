// The table of jobs, and the frame of one job's pages.

import { panel } from "../api.js";
import { windows } from "../controls.js";
import { html } from "../dom.js";
import { NONE, ago, duration, mean, number, percent, plural } from "../format.js";
import { card, count, empty, heading, jobLink, loaded, problem, stacked, table, tile } from "../parts.js";
import { WINDOWS, here, to } from "../route.js";

const VIEWS = { sandboxes: "Rollouts", tasks: "Rewards by task" };

/** A panel of tiles that counts the sandboxes of the project, or of one job. */
export const counts = (totals, period) =>
  loaded(totals, (all) =>
    html(
      "div.tiles",
      tile("Running", number(all.running), `${number(all.paused)} paused`, "good"),
      tile("Waiting", number(all.waiting), "to start", "warn"),
      tile("Requested", number(all.requested), period ?? `and ${plural(all.graders, "grader")}`, "asked"),
      tile("Failed", number(all.failed), `${all.ended ? percent(all.failed / all.ended) : NONE} of ${number(all.ended)} ended`, "bad"),
      tile("Start, median", duration(all.start?.[0]), `p95 ${duration(all.start?.[1])}`),
      tile("Mean reward", mean(all.reward), `${number(all.graded)} graded`),
    ),
  );

export function jobPage(job, content, ...controls) {
  const totals = panel("totals", { job });
  if (totals.error?.code === "not_found") return [heading(`Job ${job}`), problem(totals.error)];
  const tab = ([page, text]) => html("a", { href: to(page, { job }), "aria-current": page === here().page && "true" }, text);
  const tabs = html("nav.choices", { "aria-label": "Views of the job" }, Object.entries(VIEWS).map(tab));
  return [heading(`Job ${job ?? ""}`, tabs, html("span.grow"), controls), counts(totals), content()];
}

const states = ({ ended, failed, running, paused, waiting }) =>
  stacked(Object.entries({ done: ended - failed, bad: failed, good: running, rest: paused, warn: waiting }));

const name = ({ job }) => (job === null ? html("span.faint", "no job") : jobLink(job));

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
      ["Mean reward", (job) => mean(job.reward), "number"],
      ["Last request", (job) => ago(job.last_at), "number"],
    ],
    jobs,
    ({ job }) => job ?? "",
  );
}

export function jobs(view) {
  const answer = panel("jobs", { window: view.window });
  const cut = answer.data?.more && html("span.aside", `The first ${answer.data.rows.length}. SQL has all.`);
  return [
    heading("Jobs", windows(view)),
    card(`Sandboxes that were alive in the last ${WINDOWS[view.window]}`, cut, loaded(answer, ({ rows }) => jobTable(rows))),
  ];
}
