// What an opened step shows: its whole command, its input and output, and its changes to files.

import { panel } from "./api.js";
import { localPager } from "./controls.js";
import { diff } from "./diff.js";
import { html } from "./dom.js";
import { bytes } from "./format.js";
import { chips, loaded, problem, section } from "./parts.js";
import { state } from "./state.js";
import { terminal } from "./terminal.js";

/** One of a step's texts, a part at a time. */
function content({ serial, step }, name) {
  const [page, setPage] = state(`part ${serial} ${step} ${name}`, 1);
  const answer = panel("part", { serial, step, name, page });
  const aside = answer.data && [bytes(answer.data.size), localPager(page, answer.data.parts, setPage)];
  return section(name, aside, loaded(answer, ({ text }) => terminal(text, name)));
}

function running({ so_far: streams, withheld, final }) {
  if (withheld) return html("p.aside", withheld);
  const aside = final ? "so far; open it again for more" : "so far";
  const shown = Object.entries(streams).map(([name, text]) => section(name, aside, html("div.tail", terminal(text, name))));
  return shown.length ? shown : html("p.aside", "No output so far.");
}

/** A step's outputs alone. */
export function outputs(step, data) {
  if (data.so_far || data.withheld) return running(data);
  const silent = data.command !== undefined && !data.contents.some((name) => ["stdout", "stderr"].includes(name));
  return [data.contents.map((name) => content(step, name)), silent && html("p.aside", "No output.")];
}

export const stepPanel = ({ serial, step }) => panel("step", { serial, step });

export const contents = (step) =>
  loaded(stepPanel(step), (data) => [
    data.command === undefined
      ? html("p.id", data.description)
      : data.command !== step.title && section("command", null, html("pre", { "aria-label": "command" }, data.command)),
    problem(data.problem),
    outputs(step, data),
    (step.files > 0 || step.not_kept) && diff(step),
    html("p.settings", chips(data.settings)),
  ]);
