// A program's output, with its colours. Escape codes are parsed into spans, and never into markup.

import { html, memo } from "./dom.js";

// A control sequence, an operating system command such as a link, or a choice of character set.
const ESCAPE = /\x1b\[([0-?]*)[ -/]*([@-~])|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[()][0-9A-B]/g;
const MAX_SPANS = 20_000; // the rest has no colours
const SET = { 1: "bold", 2: "dim", 3: "italic", 4: "underline", 7: "inverse", 9: "struck" };
const UNSET = { 22: ["bold", "dim"], 23: ["italic"], 24: ["underline"], 27: ["inverse"], 29: ["struck"], 39: ["color"], 49: ["background"] };

const rgb = (...parts) => `rgb(${parts.map((part) => Math.min(255, part || 0)).join(" ")})`;

/** One of xterm's 256 colours: 16 of the theme, a cube of 6 levels a side, and 24 greys. */
function indexed(index = 0) {
  if (index < 16) return `var(--ansi-${index % 8})`;
  if (index >= 232) return rgb(...Array(3).fill(8 + 10 * (index - 232)));
  const level = (unit) => Math.floor((index - 16) / unit) % 6;
  return rgb(...[36, 6, 1].map((unit) => level(unit) && 55 + 40 * level(unit)));
}

/** The style after the parameters of a "select graphic rendition" sequence. */
function styled(before, parameters) {
  let style = { ...before };
  // With colons, an RGB colour may name a colour space, which is always empty.
  const codes = parameters.replace(":2::", ":2:").split(/[;:]/).map(Number);
  while (codes.length) {
    const code = codes.shift();
    const layer = [4, 10].includes(Math.floor(code / 10)) ? "background" : "color";
    if (code === 0) style = {};
    else if (code in SET) style[SET[code]] = true;
    else if (code in UNSET) for (const name of UNSET[code]) delete style[name];
    else if (code === 38 || code === 48) style[layer] = codes.shift() === 5 ? indexed(codes.shift()) : rgb(codes.shift(), codes.shift(), codes.shift());
    else if ([3, 4, 9, 10].includes(Math.floor(code / 10)) && code % 10 < 8) style[layer] = indexed(code % 10);
  }
  return style;
}

function span(text, { color, background, ...flags }) {
  if (!color && !background && !Object.keys(flags).length) return text;
  const element = html("span", { class: Object.keys(flags).join(" "), "data-colored": Boolean(color) }, text);
  // Set through the object model, as the content security policy forbids a `style` attribute.
  if (color) element.style.setProperty("--asked", color);
  if (background) element.style.backgroundColor = `color-mix(in srgb, ${background} 28%, transparent)`;
  return element;
}

/** Nothing is ever erased: a carriage return starts a line, and a code that moves the cursor is left out. */
function spans(output) {
  const text = output.replace(/\r+\n?/g, "\n");
  const found = [];
  let [style, end] = [{}, 0];
  for (const match of text.matchAll(ESCAPE)) {
    if (match.index > end) found.push(span(text.slice(end, match.index), style));
    end = match.index + match[0].length;
    if (match[2] === "m") style = styled(style, match[1]);
    if (found.length >= MAX_SPANS) return [...found, text.slice(end).replace(ESCAPE, "")];
  }
  return [...found, span(text.slice(end), style)];
}

export const terminal = (text, label) =>
  html("pre.terminal", { tabindex: 0, "aria-label": label }, memo(text, () => html("span", spans(text))));
