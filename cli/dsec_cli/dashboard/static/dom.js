// Elements from data. A string only ever becomes a text node or an attribute, never markup.

const SVG = "http://www.w3.org/2000/svg";
const HANDLERS = ["onblur", "onclick", "oninput", "onkeydown", "onpointerleave", "onpointermove", "onsubmit"];
// Control characters other than tab and newline, and those that reorder the text around them.
const UNPRINTABLE = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g;

const spelled = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
const absent = (value) => value === null || value === undefined || value === false;

function build(create, selector, children) {
  const [tag, ...classes] = selector.split(".");
  const element = create(tag);
  if (classes.length) element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) element[name] = value;
    else if (!absent(value)) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (absent(child)) continue;
    element.append(child instanceof Node ? child : String(child).replace(UNPRINTABLE, spelled));
  }
  return element;
}

/** `html("a.big", {href}, "text", child)`. The attributes may be left out. */
export const html = (selector, ...rest) => build((tag) => document.createElement(tag), selector, rest);
export const svg = (selector, ...rest) => build((tag) => document.createElementNS(SVG, tag), selector, rest);

class Memo extends HTMLElement {
  connectedCallback() {
    if (!this.firstChild) this.append(this.build());
  }
}
customElements.define("dsec-memo", Memo);

/** The element that `build()` gives. It is built again only once `source` has changed. */
export const memo = (source, build) => Object.assign(new Memo(), { source, build });

/** Make `old` like `fresh` in place, so that focus, selection, typing and scrolling survive. */
export function patch(old, fresh) {
  if (old.nodeName !== fresh.nodeName || old.source !== fresh.source) return old.replaceWith(fresh);
  if (old instanceof Memo) return;
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    old.setAttribute(name, value);
    if (name === "value") old.value = value; // the attribute alone does not replace what was typed
  }
  for (const name of HANDLERS) old[name] = fresh[name];
  patchChildren(old, fresh);
}

/** Children pair up by `data-key`, else by place: a focused row stays the same as others arrive. */
function patchChildren(old, fresh) {
  const byKey = (parent) => new Map([...parent.childNodes].map((child, index) => [child.dataset?.key ?? index, child]));
  const [had, wanted] = [byKey(old), byKey(fresh)];
  for (const [key, child] of had) if (!wanted.has(key)) child.remove();
  let next = old.firstChild;
  for (const [key, child] of wanted) {
    const kept = had.get(key);
    if (kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? child, next);
    if (kept) patch(kept, child);
  }
}
