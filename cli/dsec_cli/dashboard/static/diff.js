// Changes to files, from a sandbox's savepoints.

import { panel } from "./api.js";
import { disclosure, localPager } from "./controls.js";
import { html, memo } from "./dom.js";
import { bytes, plural } from "./format.js";
import { badge, loaded } from "./parts.js";
import { state } from "./state.js";

const KINDS = { added: "good", modified: "warn", deleted: "bad" };
const TYPES = { d: "a folder", l: "a symbolic link" }; // by the first letter of a mode
const ELEMENTS = { "+": "ins", "-": "del", "@": "span.faint" };
const RUN = /([^])[^\n]*\n(?:\1[^\n]*\n)*/g; // lines that begin with the same character

function lines(text) {
  const hunks = text.slice(text.indexOf("\n@@") + 1); // the title names the file
  return html("span", hunks.match(RUN).map((run) => html(ELEMENTS[run[0]] ?? "span", run)));
}

function file({ path, kind, size, mode, diff: text }) {
  const type = TYPES[mode[0]];
  const content = [kind !== "deleted" && bytes(size), text === null && "not shown as text", text === "" && "no line changed"];
  const note = [...(type ? [type] : content), kind !== "deleted" && mode];
  return html(
    "section.text",
    html("div.label", badge(kind, KINDS[kind]), html("span.id", path), html("span.aside", note.filter(Boolean).join(", "))),
    text && html("pre.diff", { tabindex: 0 }, memo(text, () => lines(text))),
  );
}

/** The diff of one step or, without one, of all. It is read again only when `version` changes. */
export function diff({ id, serial, step, version, files: count }) {
  const [places, setPlaces] = state(`diff ${serial} ${step}`, [{}]); // where each part so far begins
  const answer = panel("diff", { id, serial, step, ...places.at(-1), version: version ?? count }, { once: true });
  return loaded(answer, ({ files, next }) => {
    const go = (part) => setPlaces([...places, next].slice(0, part));
    const caches = files.filter((each) => each.is_cache);
    const folded = html("span.aside", `${plural(caches.length, "file")} in caches`);
    return [
      files.length ? files.filter((each) => !each.is_cache).map(file) : html("p.aside", "No file changed."),
      caches.length > 0 && disclosure("details", state(`caches ${serial} ${step}`, false), folded, () => caches.map(file)),
      localPager(places.length, places.length + Boolean(next), go, { isKnown: false }),
    ];
  });
}
