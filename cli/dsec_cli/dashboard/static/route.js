// Where the reader is: `#/PAGE?NAME=VALUE`. All that a page shows follows from it.

export const WINDOWS = { 300: "5 min", 900: "15 min", 3600: "1 h", 86400: "24 h", 604800: "7 d" };
const DEFAULT_WINDOW = "900";

/** A query string, without the values that are missing. */
export function query(values) {
  const text = new URLSearchParams(Object.entries(values).filter(([, value]) => value)).toString();
  return text && `?${text}`;
}

export function here() {
  const [, page, search] = location.hash.match(/^#?\/?([^?]*)(.*)/s);
  const view = Object.fromEntries(new URLSearchParams(search));
  if (!Object.hasOwn(WINDOWS, view.window)) view.window = DEFAULT_WINDOW;
  return { page: page || "overview", view };
}

/** A link to a page. The window of time goes along. */
export function to(page, view = {}) {
  const { window = here().view.window } = view;
  return `#/${page}${query({ ...view, window: window !== DEFAULT_WINDOW && window })}`;
}

/** A link to a sandbox. An id can be reused, and stands for the latest that had it up to `serial`. */
export const toSandbox = ({ id, serial }, step) => to("sandbox", { id, serial, step });

export const toComparison = ({ id, serial }, other) => to("compare", { id, serial, other: other.id, other_serial: other.serial });

/** A link to this page, with some of its view changed. */
export const changed = (changes) => to(here().page, { ...here().view, ...changes });

/** A link to the first page of this list, with another filter or order. */
export const narrowed = (changes) => changed({ ...changes, page: null, newest: null });
