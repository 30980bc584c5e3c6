// The rows of a timeline: steps, messages and events.

import { contents, stepPanel } from "./contents.js";
import { disclosure } from "./controls.js";
import { html } from "./dom.js";
import { duration, moment, plural, words } from "./format.js";
import { badge, loaded, rewardOf, section } from "./parts.js";
import { changed, here, toSandbox } from "./route.js";
import { state } from "./state.js";

const TROUBLES = new Set(["blocked", "failed", "lost", "main_failed", "refused", "rejected"]);
const ROLES = new Map(Object.entries({ assistant: "asked", agent: "asked", user: "used", tool: "rest" }));

/** `[isOpen, set]` for a step. */
export const opened = ({ serial, step }, initial = false) => state(`open ${serial} ${step}`, initial);

const blocks = (message) => message.blocks.map(({ kind, text }) => html("div.block", { "data-kind": kind }, text));
const speech = (message) => [badge(message.role, ROLES.get(message.role) ?? ""), html("div.blocks", blocks(message))];

const rewards = (row) =>
  Object.entries(row.rewards ?? {}).map(([name, reward]) => html("span.chip", html("span", name), " ", rewardOf(reward)));

function note(row, toggle) {
  const whole = toggle[0] && stepPanel(row);
  const json = ({ json }) => section("JSON", null, html("pre", { tabindex: 0 }, json));
  return disclosure("details.message", toggle, [speech(whole.data?.message ?? row.message), rewards(row)], () => loaded(whole, json));
}

function ending({ outcome, exit_code: code, failed }, isLive) {
  if (!outcome) return isLive ? badge("running") : badge("no result", "");
  return failed && badge(outcome === "exited" ? `exit ${code}` : outcome, "bad");
}

function action(row, toggle, isLive) {
  const summary = [
    html("span.command.id", row.kind === "run" && html("span.faint", "$ "), row.title),
    row.lines > 1 && html("span.aside", plural(row.lines, "line")),
    row.files > 0 && html("span.chip", plural(row.files, "file")),
    row.not_kept && badge("files not kept", "warn"),
    rewards(row),
    ending(row, isLive),
    html("span.aside.seconds", row.outcome && duration(row.seconds)),
  ];
  return disclosure("details.action", toggle, summary, () => contents(row));
}

/** A step's row. If it is the `target` of the address, it starts open and in view. */
export function stepRow(row, { isLive = false, target = false, open = target } = {}) {
  const toggle = opened(row, open);
  const link = {
    href: here().page === "sandbox" ? changed({ step: row.step, page: null }) : toSandbox(row, row.step),
    onclick: () => toggle[1](true),
    title: `Step ${row.step} of ${row.id}`,
    "aria-label": `Step ${row.step}`,
  };
  return html(
    "div.row",
    { "data-key": `${row.serial} ${row.step}`, "data-target": target },
    html("a.step", link, row.step),
    row.message ? note(row, toggle) : action(row, toggle, isLive),
    elapsed(row),
  );
}

export const eventRow = (row) =>
  html(
    "div.row",
    html("span.step"),
    row.message
      ? html("div.line", speech(row.message))
      : html("div.line.event", { "data-tone": TROUBLES.has(row.kind) ? "bad" : "" }, html("b", words(row.kind)), html("span", row.detail)),
    elapsed(row),
  );

const elapsed = (row) => row.at && html("span.elapsed", { title: moment(row.at) }, `+${duration(Math.max(0, row.elapsed))}`);
