import { panel } from "../api.js";
import { chart } from "../chart.js";
import { windows } from "../controls.js";
import { html } from "../dom.js";
import { duration, memory, number, plural } from "../format.js";
import { card, empty, heading, loaded } from "../parts.js";
import { WINDOWS, to } from "../route.js";
import { counts, jobTable } from "./jobs.js";

const JOBS_SHOWN = 6;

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

export function overview(view) {
  const status = panel("status");
  const [capacity, totals, activity, jobs] = ["capacity", "totals", "activity", "jobs"].map((name) => panel(name, { window: view.window }));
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
