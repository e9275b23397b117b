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

const drawn = new WeakMap();

/** Fill a node with `build()`, unless it shows this `data` already, so that a click or the focus isn't lost. */
export function redraw(node, data, build) {
  const key = JSON.stringify(data);
  if (drawn.get(node) === key) return;
  drawn.set(node, key);
  const controls = () => [...node.querySelectorAll("button, input, select, textarea, summary")];
  const focused = controls().indexOf(document.activeElement);
  fill(node, build());
  if (focused >= 0) controls()[focused]?.focus({ preventScroll: true });
}

export const link = (text, onclick) => el("button", { type: "button", class: "link", onclick }, text);

/** Each row is a list of cells, of which the first is its heading. */
export function table(title, headings, rows) {
  const head = headings.map((text) => el("th", { scope: "col" }, el("bdi", {}, text)));
  const cell = (content) => (content?.tagName === "TD" ? content : el("td", {}, content));
  const row = ([first, ...others]) => el("tr", {}, el("th", { scope: "row" }, first), others.map(cell));
  const parts = [el("thead", {}, el("tr", {}, head)), el("tbody", {}, rows.map(row))];
  const attributes = { class: "scrolls", tabindex: 0, role: "group", "aria-label": title };
  return el("div", attributes, el("table", { "aria-label": title }, parts));
}

/** Buttons that turn the pages of a long list. `go(offset)` shows one. */
export function pager(offset, size, total, go) {
  if (total <= size) return null;
  const turn = (text, name, to) =>
    el("button", { "aria-label": name, disabled: to < 0 || to >= total, onclick: () => go(to) }, text);
  const place = `${offset + 1} to ${Math.min(total, offset + size)} of ${total.toLocaleString("en")}`;
  const [back, on] = [turn("‹", "Previous page", offset - size), turn("›", "Next page", offset + size)];
  return el("span", { class: "pager" }, back, place, on);
}

/** The offset of the last page, for a list that has become shorter than `offset`. */
export const lastPage = (size, total) => Math.max(0, Math.ceil(total / size) - 1) * size;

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
