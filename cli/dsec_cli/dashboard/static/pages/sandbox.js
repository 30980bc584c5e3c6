// One sandbox: what it asked for, why it got its reward, its forks, and all that happened to it.

import { panel } from "../api.js";
import { disclosure, field, pager } from "../controls.js";
import { diff } from "../diff.js";
import { html } from "../dom.js";
import { forks } from "../forks.js";
import { duration, memory, moment, number, percent, plural } from "../format.js";
import { grades } from "../grades.js";
import { card, chips, earlier, heading, jobLink, loaded, problem, sandboxLink, stacked, stateOf } from "../parts.js";
import { changed, to, toComparison, toSandbox } from "../route.js";
import { state } from "../state.js";
import { eventRow, opened, stepRow } from "../steps.js";

const SHARE_TONES = {
  starting: "good",
  commands: "asked",
  other_steps: "used",
  background: "used",
  idle: "done",
  paused: "rest",
  stopping: "",
}; // the others are waits

function facts({ spec, summary, ...data }) {
  const labels = chips(spec.labels, (label) => to("sandboxes", { job: spec.job, label }));
  const origin = toSandbox(earlier(data.forked_from, data), data.forked_at_step);
  const all = {
    "Grader of": data.graded && sandboxLink(earlier(data.graded, data)),
    "Fork of": data.forked_from && html("a", { href: origin }, html("span.id", data.forked_from), ` at step ${data.forked_at_step}`),
    Job: spec.job && jobLink(spec.job),
    Labels: labels.length > 0 && labels,
    // Those of a fork or a grader are digests, which the timeline has.
    Image: !data.graded && !data.forked_from && [spec.image, ...spec.layers].join(" + "),
    "Asked for": `${spec.backend}, ${number(spec.cpus)} CPU, ${memory(spec.memory_mb)}`,
    Node: data.node && html("a", { href: to("sandboxes", { node: data.node }) }, data.node),
    Requested: moment(data.requested_at),
    "Why it ended": summary.why,
  };
  const shown = Object.entries(all).filter(([, value]) => value);
  return html("dl.facts", shown.map(([name, value]) => html("div", html("dt", name), html("dd", value))));
}

function spent({ shares, summary: { spent, seconds } }) {
  const toneOf = (name) => SHARE_TONES[name] ?? "warn";
  const key = (share) =>
    html(
      "span.key",
      { "data-tone": toneOf(share.name) },
      `${shares[share.name]} `,
      html("b", duration(share.seconds)),
      ` ${percent(share.seconds / (seconds || 1))}`,
    );
  const reasons = (share) => share.reasons.map((reason) => html("p.aside", `${shares[share.name]}: ${reason}`));
  const parts = spent.map((share) => [toneOf(share.name), share.seconds]);
  return spent.length > 0 && html("div.spent", stacked(parts), html("div", spent.map(key)), spent.map(reasons));
}

function changes({ spec, serial, steps, summary }, id) {
  if (!spec.savepoints) {
    const advice = ["To see what each step changed in the files, create a container with ", html("code", "savepoints=True"), "."];
    return html("p.aside.advice", advice);
  }
  const all = () => diff({ id, serial, version: `${steps} ${summary.state}` });
  const summaryLine = html("span", "All changes to files");
  return html("div.row", html("span.step"), disclosure("details", state(`changes ${serial}`, false), summaryLine, all));
}

function timeline(data, answer, view) {
  const isLive = data.summary.state !== "ended";
  const actions = answer.data?.rows.filter((row) => row.step && !row.message) ?? [];
  const allOpen = actions.length > 0 && actions.every((row) => opened(row)[0]);
  const controls = [
    html("span.aside.grow", plural(data.steps, "step")),
    field("Go to a step", "", (step) => changed({ step, page: null }), { type: "number", min: 1, max: data.steps, required: true }),
    html("button", { onclick: () => actions.forEach((row) => opened(row)[1](!allOpen)) }, allOpen ? "Close all" : "Open all"),
  ];
  const row = (each) => (each.step ? stepRow(each, { isLive, target: each.step === Number(view.step) }) : eventRow(each));
  const list = ({ rows, page, size, omitted }) => [
    view.step > data.steps && problem({ message: `this sandbox has no step ${view.step}` }),
    html("div.rows.timeline", { "data-target": Boolean(view.page) }, html("div", !data.graded && changes(data, view.id)), rows.map(row)),
    omitted > 0 && html("p.aside.advice", `${plural(omitted, "event")} left out. `, html("code", "dsec history"), " has all."),
    pager({ page, size, count: data.steps }, () => ({ step: null })),
  ];
  return card("Timeline", controls, loaded(answer, list));
}

export function sandbox(view) {
  const { id, serial, page } = view;
  const step = view.step !== "0" && view.step; // the start has no row
  const [answer, steps] = [panel("sandbox", { id, serial }), panel("steps", { id, serial, step, page })];
  const badge = answer.data && stateOf({ ...answer.data, state: answer.data.summary.state });
  const story = (data) =>
    html(
      "div.stack",
      html("section.card", facts(data), spent(data)),
      html("div", grades(data.rewards, view)),
      html("div", forks(panel("forks", { serial: data.serial }), { id, serial: data.serial })),
      timeline(data, steps, view),
    );
  const comparer = field("Compare with an id", "", (other) => toComparison(view, { id: other }), { required: true });
  return [heading(`Sandbox ${id ?? ""}`, html("span.grow", badge), comparer), loaded(answer, story)];
}
