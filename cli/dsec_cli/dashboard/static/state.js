// What the reader has done that the address does not hold, such as opening a step.

const values = new Map();
let frame;

/** Draw the page again, once however often this is called before the next frame. */
export function redraw() {
  frame ??= requestAnimationFrame(() => {
    frame = undefined;
    dispatchEvent(new Event("redraw"));
  });
}

/** `[value, set]` for a key. Setting it redraws the page. */
export const state = (key, initial) => [
  values.get(key) ?? initial,
  (value) => {
    values.set(key, value);
    redraw();
  },
];
