// One sandbox: what it asked for, where its time went, and all that happened to it.

import { html } from "../dom.js";
import { duration, memory, moment, number, percent } from "../format.js";
import { badge, bar, card, chips, heading, loaded, stacked, table } from "../parts.js";
import { to } from "../route.js";

const SHARE_TONES = {
  starting: "good",
  commands: "asked",
  other_steps: "used",
  background: "used",
  idle: "done",
  paused: "rest",
  stopping: "",
}; // the others are waits
const TROUBLES = new Set(["blocked", "failed", "lost", "refused", "rejected"]);

export const panels = ({ id }) => ({ sandbox: { id } });

function facts({ spec, moments, summary }) {
  const all = {
    Image: [spec.image, ...spec.layers].join(" + "),
    Backend: spec.backend,
    "Asked for": `${number(spec.cpus)} CPU, ${memory(spec.memory_mb)}`,
    Job: spec.job && html("a", { href: to("sandboxes", { job: spec.job }) }, spec.job),
    Requested: moment(moments[0].at),
    Labels: Object.keys(spec.labels).length > 0 && chips(spec.labels),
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
  return html("div.spent", stacked(parts, "svg.bar.tall"), html("div", spent.map(key)), spent.map(reasons));
}

function timeline({ moments, summary }) {
  const whole = Math.max(summary.seconds, ...moments.map((each) => each.elapsed + (each.seconds ?? 0))) || 1;
  const toneOf = (each) => (each.failed || TROUBLES.has(each.kind) ? "bad" : each.step ? "asked" : "");
  const span = (each) => {
    const size = Math.max(0.012, (each.seconds ?? 0) / whole);
    return bar([{ tone: toneOf(each), from: Math.min(each.elapsed / whole, 1 - size), size }]);
  };
  const detail = (each) => {
    const text = each.step ? html("span.id", each.detail) : each.detail;
    return each.output ? html("details", html("summary", text), html("pre", each.output)) : text;
  };
  const columns = [
    ["After", (each) => html("span", { title: moment(each.at) }, duration(each.elapsed)), "number"],
    ["Step", (each) => each.step ?? "", "number"],
    ["What", (each) => badge(each.kind, toneOf(each))],
    ["Detail", detail, "what"],
    ["When", span, "wide"],
  ];
  return html("div.timeline", table(columns, moments));
}

function story(data) {
  const cut = data.more && html("span.aside", `The first ${number(data.steps)} steps. `, html("code", "dsec history"), " has all.");
  return html(
    "div.stack",
    card("Request", null, facts(data)),
    !data.more && card("Where the time went", html("span.aside", `${duration(data.summary.seconds)} in all`), spent(data)),
    card("Timeline", cut, timeline(data)),
  );
}

export const draw = ({ sandbox }, view) => [
  heading(`Sandbox ${view.id ?? ""}`, html("span.grow", sandbox.data && badge(sandbox.data.summary.state))),
  loaded(sandbox, story),
];
