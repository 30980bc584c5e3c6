// Shows the page that the address names. A page is a function `draw(view)`. It asks for its data with
// `panel`, and is called again whenever any of that arrives.

import { panel, tracking } from "./api.js";
import { html, patch } from "./dom.js";
import { compare } from "./pages/compare.js";
import { jobs } from "./pages/jobs.js";
import { nodes } from "./pages/nodes.js";
import { overview } from "./pages/overview.js";
import { sandbox } from "./pages/sandbox.js";
import { sandboxes } from "./pages/sandboxes.js";
import { sql } from "./pages/sql.js";
import { tasks } from "./pages/tasks.js";
import { empty, problem } from "./parts.js";
import { here, to } from "./route.js";
import { arrive, settle } from "./scroll.js";
import { redraw } from "./state.js";

const PAGES = new Map(Object.entries({ overview, nodes, jobs, tasks, sandboxes, sandbox, compare, sql }));
const TABS = { overview: "Overview", nodes: "Nodes", jobs: "Jobs", sandboxes: "Sandboxes", sql: "SQL" };
const TAB_OF = { sandbox: "sandboxes", compare: "sandboxes" };

const main = document.querySelector("main");
const missing = () => empty("No such page", "Choose one above.");
let shown = {};

function header(page, view, status) {
  const current = view.job ? "jobs" : (TAB_OF[page] ?? page);
  const tab = ([name, label]) => html("a", { href: to(name), "aria-current": name === current && "page" }, label);
  const [tone, health] = status.error ? ["bad", "Reconnecting"] : status.data ? ["good", "Live"] : ["", "Connecting"];
  return html(
    "header",
    html("a.brand", { href: to("overview") }, html("img", { src: "icon.svg", alt: "" }), "dsec"),
    html("nav", { "aria-label": "Pages" }, Object.entries(TABS).map(tab)),
    html("span.project", { title: "The project" }, status.data?.project),
    html("span.badge", { role: "status", "data-tone": tone }, health),
  );
}

function draw() {
  const { page, view } = here();
  const isNew = page !== shown.page || view.id !== shown.id || view.serial !== shown.serial;
  arrive(isNew);
  if (isNew && shown.page) {
    main.replaceChildren();
    main.focus({ preventScroll: true });
  }
  shown = { page, id: view.id, serial: view.serial };
  const status = panel("status");
  patch(document.querySelector("header"), header(page, view, status));
  const attributes = { tabindex: -1, "data-away": Boolean(status.error) };
  patch(main, html("main", attributes, html("div.outage", problem(status.error)), (PAGES.get(page) ?? missing)(view)));
  document.title = `${main.querySelector("h1")?.textContent ?? "Dashboard"} · dsec`;
  settle();
}

const show = () => tracking(draw, redraw);
addEventListener("hashchange", show);
addEventListener("redraw", show);
show();
