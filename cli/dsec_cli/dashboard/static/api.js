// Calls to the dashboard's server. Each gives `{data}` or `{error: {code, message}}`.

import { query } from "./route.js";

const POLL_MS = 2000;
const MAX_REMEMBERED = 30;

const watched = new Map(); // by path: `{answer, controller}`
const remembered = new Map(); // by path: the data of panels that were left, so that Back is instant
let needed = new Set();
let onAnswer;

export async function ask(path, options) {
  try {
    const response = await fetch(`api/${path}`, options);
    if (response.ok) return await response.json();
    return { error: { code: "refused", message: await response.text() } };
  } catch {
    const message = "the dashboard's server does not answer. Run `dsec dashboard`, and open its new link.";
    return { error: { code: "gone", message } };
  }
}

/** Keep asking while the tab is in view, until the data is `final`. After an error, the last data stays. */
async function poll(path, entry, once) {
  const { signal } = entry.controller;
  for (let first = true; !signal.aborted; first = false) {
    if (first || !document.hidden) {
      const { data, error } = await ask(path, { signal });
      if (signal.aborted) return;
      entry.answer = { data: data ?? entry.answer.data, error };
      onAnswer();
      if (data && (once || data.final)) return;
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

/** A panel's latest answer, which is empty at first. It is renewed for as long as pages ask for it. */
export function panel(name, view = {}, { once = false } = {}) {
  const path = name + query(view);
  needed.add(path);
  if (!watched.has(path)) {
    watched.set(path, { answer: { data: remembered.get(path) }, controller: new AbortController() });
    poll(path, watched.get(path), once);
  }
  return watched.get(path).answer;
}

/** Run `draw`, and stop renewing the panels that it did not ask for. `again` is called after each answer. */
export function tracking(draw, again) {
  [needed, onAnswer] = [new Set(), again];
  draw();
  for (const [path, { answer, controller }] of watched) {
    if (needed.has(path)) continue;
    controller.abort();
    watched.delete(path);
    remembered.delete(path);
    remembered.set(path, answer.data);
    if (remembered.size > MAX_REMEMBERED) remembered.delete(remembered.keys().next().value);
  }
}
