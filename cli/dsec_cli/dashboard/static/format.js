// Numbers and times as people read them. Times are seconds since the epoch, shown in local time.

export const NONE = "–";

const orNone = (format) => (value) => (value === null || value === undefined ? NONE : format(value));
const digits = (value, most) => value.toLocaleString("en", { maximumFractionDigits: most });
const local = (at, options) => new Date(at * 1000).toLocaleString("en", { hourCycle: "h23", ...options });

export const number = orNone((value) => digits(value, value >= 100 ? 0 : value >= 10 ? 1 : 2));
/** A reward to so many digits, or to more if those would make it look like a whole number. */
export function reward(value, precision = 6) {
  const rounded = Number(value.toPrecision(precision));
  return rounded !== value && Number.isInteger(rounded) ? reward(value, precision + 1) : String(rounded);
}

export const mean = orNone((value) => reward(Number(value.toPrecision(12)), 3));
export const bytes = (size) => plural(size, "byte");
export const percent = (share) => (share > 0 && share < 0.01 ? "<1%" : `${digits(100 * share, 0)}%`);
export const words = orNone((name) => name.replaceAll("_", " "));
export const plural = (count, one, many = `${one}s`) => `${number(count)} ${count === 1 ? one : many}`;

export const memory = orNone((mb) => {
  if (mb >= 2 ** 20) return `${number(mb / 2 ** 20)} TiB`;
  return mb >= 1024 ? `${digits(mb / 1024, 1)} GiB` : `${digits(mb, mb < 10 ? 1 : 0)} MiB`;
});

export const duration = orNone((seconds) => {
  if (seconds < 0.9995) return `${digits(seconds * 1000, seconds < 0.01 ? 1 : 0)} ms`;
  if (seconds < 100) return `${digits(seconds, 1)} s`;
  if (seconds < 6000) return `${digits(seconds / 60, seconds < 600 ? 1 : 0)} min`;
  return seconds < 172800 ? `${digits(seconds / 3600, 1)} h` : `${digits(seconds / 86400, 1)} d`;
});

export const ago = orNone((at) => {
  const seconds = Math.round(Date.now() / 1000 - at);
  return seconds < 2 ? "just now" : `${duration(seconds)} ago`;
});

export const clock = (at) => local(at, { hour: "2-digit", minute: "2-digit" });
export const day = (at) => local(at, { month: "short", day: "numeric" });
export const moment = orNone((at) => `${day(at)}, ${local(at, { timeStyle: "medium" })}`);
