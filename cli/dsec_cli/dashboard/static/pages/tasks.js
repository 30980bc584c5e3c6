// A job's rewards by task, or by any other label.

import { panel } from "../api.js";
import { choices, pager } from "../controls.js";
import { html } from "../dom.js";
import { mean, number, reward } from "../format.js";
import { card, count, loaded, rewardTone, table } from "../parts.js";
import { to, toComparison, toSandbox } from "../route.js";
import { jobPage } from "./jobs.js";

function squares({ newest, rollouts }) {
  const square = (each) => {
    const label = `${each.id}: ${each.reward === null ? "no reward" : reward(each.reward)}${each.fallback ? ", a fallback" : ""}`;
    const looks = { "data-tone": rewardTone(each), "data-fallback": each.fallback, title: label, "aria-label": label };
    return html("a.square", { href: toSandbox(each), ...looks });
  };
  const sorted = newest.toSorted((a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity) || 0);
  return [sorted.map(square), rollouts > newest.length && html("span.faint", ` of ${number(rollouts)}`)];
}

function list(data, { job, by = "task", page = 1 }) {
  const name = ({ task }) =>
    task === null ? html("span.faint", `no label ${by}`) : html("a", { href: to("sandboxes", { job, label: `${by}=${task}` }), title: task }, task);
  const extremes = ({ extremes: pair }) => pair && html("a", { href: toComparison(...pair) }, "Best and worst");
  const columns = [
    [by, name, "name long"],
    ["Mean reward", (row) => html("b", mean(row.mean)), "number"],
    ["Rollouts", squares, "wide"],
    ["Graded", (row) => `${number(row.graded)} of ${number(row.rollouts)}`, "number"],
    ["Fallbacks", (row) => count(row.fallbacks, "warn"), "number"],
    ["Failed", (row) => count(row.failed, "bad"), "number"],
    ["Compare", extremes, "number"],
  ];
  return [table(columns, data.rows, (row) => row.task ?? ""), pager({ ...data, page: Number(page) })];
}

export function tasks(view) {
  const { job, by, page } = view;
  return jobPage(job, () => {
    const answer = panel("tasks", { job, by, page });
    const labels = Object.fromEntries((answer.data?.labels ?? []).map((name) => [name, name]));
    const chooser = answer.data?.labels.length > 0 && [html("span.grow"), html("span.aside", "Group by"), choices("Group by", "by", labels, by ?? "task")];
    return card("Lowest mean first", chooser, loaded(answer, (data) => list(data, view)));
  });
}
