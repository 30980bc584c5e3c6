// Why a sandbox got its rewards: each outcome, the failed tests, and what the grader printed.

import { outputs, stepPanel } from "./contents.js";
import { disclosure } from "./controls.js";
import { html } from "./dom.js";
import { number, reward as exact, words } from "./format.js";
import { badge, card, loaded, rewardTone, section } from "./parts.js";
import { toSandbox } from "./route.js";
import { state } from "./state.js";

const list = (title, items, aside) =>
  items.length > 0 && section(title, aside, html("ul.id", { "aria-label": title, tabindex: 0 }, items.map((item) => html("li", item))));

const reasons = (byPath) => Object.entries(byPath).map(([path, why]) => [path, html("span.faint", `  ${why}`)]);

function details({ failed, counts, dropped, suspect, metadata, run }) {
  const tests = Object.entries(counts).map(([outcome, count]) => `${number(count)} ${outcome}`).join(", ");
  const cut = counts.failed > failed.length ? `. The first ${failed.length} are listed; the view test_results has all` : "";
  return [
    list("Failed tests", failed, tests + cut),
    list("Changes that did not reach the grader", reasons(dropped)),
    list("Suspect files", reasons(suspect)),
    metadata && section("Metadata", null, html("pre", { tabindex: 0 }, metadata)),
    run && loaded(stepPanel(run), (data) => [html("p.id", html("span.faint", "$ "), data.command), outputs(run, data)]),
  ];
}

function grade(each, isOpen) {
  const summary = [
    html("strong.score", { "data-tone": rewardTone(each) }, exact(each.reward, 17)),
    each.fallback && badge(`fallback: ${words(each.outcome)}`, "warn"),
    html("span.chip", each.name, each.step !== null && (each.step ? ` after step ${each.step}` : " at the start")),
    html("span.reason", each.reason),
  ];
  const link = each.run && html("a", { href: toSandbox(each.run, each.run.step) }, "Grader");
  return html("div.row", disclosure("details.grade", state(`grade ${each.at} ${each.grader}`, isOpen), summary, () => details(each)), link);
}

/** The first reward starts open, unless it is full marks or the address points at a step. */
export const grades = (rewards, view) =>
  rewards.length > 0 &&
  card("Rewards", null, html("div.rows.grades", rewards.map((each, index) => grade(each, index === 0 && each.reward < 1 && !view.step))));
