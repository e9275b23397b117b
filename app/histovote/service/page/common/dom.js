// Building elements. Strings only ever become text nodes or attribute values, never markup.

export const $ = (id) => document.getElementById(id);

/** `on...` attributes are listeners, and `style` is an object. Null and false are left out, among children too. */
export function el(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(node.style, value);
    else if (isPresent(value)) node.setAttribute(name, value === true ? "" : value);
  }
  return fill(node, children);
}

export function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter(isPresent));
  return node;
}

const isPresent = (value) => value !== null && value !== undefined && value !== false;

export const option = (value, text = value) => el("option", { value }, text);

/** Show a message in an element, or hide the element if there is none. */
export function announce(id, message) {
  // A screen reader would repeat a live region that is set to the same text.
  if ($(id).textContent !== (message ?? "")) $(id).textContent = message ?? "";
  $(id).hidden = !message;
}

export function save(name, content, type) {
  const url = URL.createObjectURL(new Blob([content], { type }));
  el("a", { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}
