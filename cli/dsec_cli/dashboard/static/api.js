// Calls to the dashboard's server. Each gives `{data}` or `{error: {code, message}}`.

import { query } from "./route.js";

const POLL_MS = 2000;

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

/** Keep asking for a panel while the tab is in view. After an error, its last data stays. */
export async function watch(panel, view, signal, show) {
  let data;
  for (let first = true; !signal.aborted; first = false) {
    if (first || !document.hidden) {
      const answer = await ask(panel + query(view), { signal });
      if (signal.aborted) return;
      data = answer.data ?? data;
      show({ data, error: answer.error });
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}
