import { ask } from "../api.js";
import { html } from "../dom.js";
import { duration, number, plural } from "../format.js";
import { card, empty, heading, problem, table } from "../parts.js";

const NUMERIC = /^(U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL\([\d, ]*\))$/;
const EXAMPLES = {
  "How sandboxes ended": `select image, end_reason, count(*) as sandboxes
from sandboxes
where state = 'ended'
group by all order by sandboxes desc`,
  "Slowest commands": `select sandbox_id, command, outcome, exit_code, round(duration, 2) as seconds
from commands
order by duration desc nulls last limit 20`,
  "Asked and used": `select job, round(sum(asked_cpu_seconds)) as asked, round(sum(used_cpu_seconds)) as used
from usage
group by all order by asked desc limit 20`,
  "All views": "show tables",
};

// These outlive a visit to another page.
let text = Object.values(EXAMPLES)[0];
let answer = {};
let running; // the query under way, as its AbortController

export const panels = () => ({});

function result({ columns, rows, count }) {
  const column = ([name, type], index) => [
    [name, html("small", type)],
    (row) => row[index] ?? html("span.faint", "NULL"),
    NUMERIC.test(type) ? "number" : "value",
  ];
  return [html("div.result", table(columns.map(column), rows)), !count && empty("No rows")];
}

function summary({ data, seconds }) {
  const cut = data.count > data.rows.length ? `the first ${number(data.rows.length)} of ` : "";
  return `${cut}${plural(data.count, "row")}, in ${duration(seconds)}`;
}

export function draw(_, view, redraw) {
  async function run() {
    running?.abort();
    running = new AbortController();
    const [{ signal }, began] = [running, performance.now()];
    redraw();
    const got = await ask("sql", { method: "POST", body: JSON.stringify({ query: text }), signal });
    if (signal.aborted) return;
    answer = { ...got, seconds: (performance.now() - began) / 1000 };
    stop();
  }
  function stop() {
    running.abort();
    running = undefined;
    redraw();
  }
  const example = ([label, query]) => {
    const onclick = () => {
      text = document.querySelector("textarea").value = query;
      run();
    };
    return html("button", { onclick }, label);
  };
  const editor = html("textarea", {
    "aria-label": "Query",
    rows: 7,
    spellcheck: "false",
    oninput: (event) => (text = event.target.value),
    onkeydown: (event) => void (event.key === "Enter" && (event.ctrlKey || event.metaKey) && run()),
  });
  editor.value = text;
  return [
    heading("SQL"),
    card(
      "Query",
      html("span.aside", "One SELECT, in DuckDB's SQL. Ctrl+Enter runs it."),
      editor,
      html(
        "div.actions",
        html("button.primary", { onclick: running ? stop : run }, running ? "Cancel" : "Run"),
        Object.entries(EXAMPLES).map(example),
      ),
    ),
    card(
      "Result",
      html("span.aside", { role: "status" }, running ? "Running…" : answer.data && summary(answer)),
      problem(answer.error) ?? (answer.data ? result(answer.data) : empty("Nothing has run yet", "Write a query, or pick an example.")),
    ),
  ];
}
