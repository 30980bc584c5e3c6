// Two rollouts side by side, from where they part.

import { panel } from "../api.js";
import { pager } from "../controls.js";
import { html } from "../dom.js";
import { plural } from "../format.js";
import { card, empty, heading, loaded, rewardOf, sandboxLink, stateOf } from "../parts.js";
import { stepRow } from "../steps.js";

const VERDICTS = { same: "The same in both", result: "The same action, with another result" };

function side(sandbox, { data }) {
  const grade = data?.rewards.find((each) => each.step === null && each.reward === data.reward);
  return html(
    "div.side",
    html(
      "div.fork",
      sandboxLink(sandbox),
      data && stateOf({ ...data, state: data.summary.state }),
      grade && rewardOf(grade),
    ),
    html("p.aside", grade?.reason),
  );
}

export function compare({ id, serial, other, other_serial, page = 1 }) {
  const answer = panel("comparison", { id, serial, other, other_serial, page });
  const ends = [{ id, serial }, { id: other, serial: other_serial }].map((each) => [each, panel("sandbox", each)]);
  const isLive = (index) => ends[index][1].data?.summary.state !== "ended";
  const list = ({ turns, verdicts, count, size }) => {
    const turn = (sides, index) => {
      const open = (row) => index === 0 && Number(page) === 1 && !row.message;
      const column = (rows, at) => html("div.rows", rows.map((row) => stepRow(row, { isLive: isLive(at), open: open(row) })));
      return html("div.turn", html("p.verdict.aside", VERDICTS[verdicts[index]]), sides.map(column));
    };
    return [
      html("div.turn.ends", ends.map((each) => side(...each))),
      count ? turns.map(turn) : empty("They do not part", "Both took the same actions, with the same results."),
      pager({ page: Number(page), size, count }),
    ];
  };
  const shared = answer.data?.shared;
  const title = shared ? `After ${plural(shared, "action")} in common` : shared === 0 ? "From the start" : "Comparison";
  return [heading("Two rollouts"), card(title, null, loaded(answer, list))];
}
