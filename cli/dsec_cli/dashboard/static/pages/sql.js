// Any query. The address holds it, so a link or a reload runs it again.

import { ask } from "../api.js";
import { html } from "../dom.js";
import { duration, number, plural } from "../format.js";
import { card, empty, heading, jobLink, problem, sandboxLink, table } from "../parts.js";
import { here, to, toSandbox } from "../route.js";
import { redraw } from "../state.js";

const NUMERIC = /^(U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL\([\d, ]*\))$/;
const EXAMPLES = {
  "How sandboxes ended": `select image, end_reason, count(*) as sandboxes
from sandboxes
where state = 'ended'
group by all order by sandboxes desc`,
  "Slowest commands": `select sandbox_id, step, command, outcome, exit_code, round(duration, 2) as seconds
from commands
order by duration desc nulls last limit 20`,
  "Asked and used": `select job, round(sum(asked_cpu_seconds)) as asked, round(sum(used_cpu_seconds)) as used
from usage
group by all order by asked desc limit 20`,
  "All views": "show tables",
};

const SAVE_MS = 300; // browsers limit how often an address may be replaced

// These outlive a visit to another page.
let text = Object.values(EXAMPLES)[0];
let saved; // the query that the address had last
let saving;
let answer = {};
let running; // the query under way, as its AbortController

function result({ columns, rows, count, ids }) {
  const sandboxes = new Set(ids);
  const [owner, serial] = ["sandbox_id", "serial"].map((wanted) => columns.findIndex(([name]) => name === wanted));
  const cell = (name, value, row) => {
    if (value === null) return html("span.faint", "NULL");
    if (name === "job") return jobLink(value);
    if (name === "step" && sandboxes.has(row[owner])) return html("a", { href: toSandbox({ id: row[owner], serial: row[serial] }, value) }, value);
    return sandboxes.has(value) ? sandboxLink({ id: value, serial: ["id", "sandbox_id"].includes(name) && row[serial] }) : value;
  };
  const column = ([name, type], index) => [
    [name, html("small", type)],
    (row) => cell(name, row[index], row),
    NUMERIC.test(type) ? "number" : "value",
  ];
  return [html("div.result", table(columns.map(column), rows)), !count && empty("No rows")];
}

function summary({ data, seconds }) {
  const cut = data.count > data.rows.length ? `the first ${number(data.rows.length)} of ` : "";
  return `${cut}${plural(data.count, "row")}, in ${duration(seconds)}`;
}

function save() {
  clearTimeout(saving);
  if (here().page !== "sql") return;
  saved = text;
  history.replaceState(history.state, "", to("sql", { q: text }));
}

function edit(event) {
  text = event.target.value;
  clearTimeout(saving);
  saving = setTimeout(save, SAVE_MS);
}

async function run() {
  save();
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
  running?.abort();
  running = undefined;
  redraw();
}

function load(query) {
  text = query;
  document.querySelectorAll("textarea").forEach((editor) => (editor.value = query));
  run();
}

export function sql({ q }) {
  if (q && q !== saved) load(q);
  else if (!q && saved) save(); // the reader has come back by the tab
  const example = ([label, query]) => html("button", { onclick: () => load(query) }, label);
  const editor = html("textarea", {
    "aria-label": "Query",
    rows: 7,
    spellcheck: "false",
    oninput: edit,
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
