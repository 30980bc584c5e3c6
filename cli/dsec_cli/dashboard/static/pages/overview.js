import { chart } from "../chart.js";
import { html } from "../dom.js";
import { NONE, duration, memory, number, percent, plural } from "../format.js";
import { card, empty, heading, loaded, tile, windows } from "../parts.js";
import { WINDOWS, to } from "../route.js";
import { jobTable } from "./jobs.js";

const JOBS_SHOWN = 6;

export const panels = ({ window }) => ({ capacity: { window }, totals: { window }, activity: { window }, jobs: { window } });

/** A panel of tiles that counts the sandboxes of the project, or of one job. */
export const counts = (totals, period) =>
  loaded(totals, (all) =>
    html(
      "div.tiles",
      tile("Running", number(all.running), `${number(all.paused)} paused`, "good"),
      tile("Waiting", number(all.waiting), "to start", "warn"),
      tile("Requested", number(all.requested), period, "asked"),
      tile("Failed", number(all.failed), `${all.ended ? percent(all.failed / all.ended) : NONE} of ${number(all.ended)} ended`, "bad"),
      tile("Start, median", duration(all.start?.[0]), `p95 ${duration(all.start?.[1])}`),
      tile("Mean reward", number(all.reward), `${number(all.graded)} graded`),
    ),
  );

const RESOURCES = {
  cpus: { title: "CPUs", unit: number },
  memory_mb: { title: "Memory", unit: memory, binary: true },
};

/** A card for each resource: what was asked for and used, against what `nodes` have. */
export function capacityCards(capacity, nodes = []) {
  return Object.entries(RESOURCES).map(([name, resource]) => {
    const value = nodes.reduce((sum, node) => sum + (node.state === "up" ? node.capacity[name] : 0), 0);
    const draw = ({ since, step, ...columns }) => {
      const series = ["asked", "used"].map((tone) => ({ label: tone, tone, values: columns[`${tone}_${name}`] }));
      return chart({ ...resource, since, step, series, limit: value > 0 && { label: "capacity", value } });
    };
    return card(resource.title, null, loaded(capacity, draw));
  });
}

export const rootOnly = () =>
  card("Capacity", null, empty("Not shown to this project", "Use over time is for the root project, ", html("code", "default"), "."));

function requests({ since, step, requested, failed }) {
  const series = [
    { label: "requested", tone: "asked", values: requested },
    { label: "failed", tone: "bad", values: failed },
  ];
  return chart({ title: "Sandboxes", since, step, series, unit: number, bars: true });
}

export function draw({ status, capacity, totals, activity, jobs }, view) {
  const nodes = status.data?.nodes;
  const up = nodes && html("a.aside", { href: to("nodes") }, `${number(nodes.filter((node) => node.state === "up").length)} of ${plural(nodes.length, "node")} up`);
  const each = activity.data && html("span.aside", `for each ${duration(activity.data.step)}`);
  return [
    heading("Overview", html("span.grow", up), windows(view)),
    counts(totals, `in the last ${WINDOWS[view.window]}`),
    html(
      "div.columns",
      status.data?.root === false ? rootOnly() : capacityCards(capacity, nodes),
      card("Sandboxes", each, loaded(activity, requests)),
    ),
    card("Jobs", html("a.aside", { href: to("jobs") }, "All jobs"), loaded(jobs, ({ rows }) => jobTable(rows.slice(0, JOBS_SHOWN)))),
  ];
}
