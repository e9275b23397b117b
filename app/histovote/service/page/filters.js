// Which images the gallery shows, and in what order.

import { $, el, fill, option } from "./dom.js";
import { byName } from "./intake.js";
import { count, kindOf, VERDICTS } from "./wording.js";

const DOUBT = ["uncertain", "mixed", "confident", "rejected", "error"];
let verdict = null;
let classes = [];
const buttons = new Map();

export function watchFilters(onChange) {
  for (const [kind, { name, sign }] of Object.entries(VERDICTS)) {
    const onclick = () => {
      verdict = verdict === kind ? null : kind;
      onChange();
    };
    const parts = [el("b", { class: `sign ${kind}`, "aria-hidden": "true" }, sign), `${name} `, el("span")];
    buttons.set(kind, el("button", { class: "pill", onclick }, parts));
  }
  fill($("verdicts"), [...buttons.values()]);
  $("class-filter").onchange = $("order").onchange = onChange;
}

/** Show everything again, with this model's classes to choose from. */
export function resetFilters(card) {
  verdict = null;
  classes = card?.classes ?? [];
  fill(
    $("class-filter"),
    option("", "All classes"),
    classes.map((name, number) => option(number, name)),
  );
}

/** The items to show, in order. It also brings the filters' counts up to date. */
export function arrange(items) {
  const done = items.filter(({ result }) => result);
  const kinds = tally(done.map(({ result }) => kindOf(result)));
  for (const [kind, button] of buttons) {
    button.hidden = !kinds.has(kind) && kind !== verdict;
    button.setAttribute("aria-pressed", kind === verdict);
    button.lastChild.textContent = (kinds.get(kind) ?? 0).toLocaleString("en");
  }
  const labels = tally(done.map(({ result }) => result.label));
  classes.forEach((name, number) => {
    $("class-filter").options[number + 1].textContent = `${name}: ${count(labels.get(name) ?? 0, "image")}`;
  });

  const label = classes[$("class-filter").selectedIndex - 1];
  const matches = ({ result }) => (!verdict || kindOf(result) === verdict) && (!label || result.label === label);
  const shown = verdict || label ? done.filter(matches) : [...items];
  const order = $("order").value;
  if (order === "name") return shown.sort((a, b) => byName(a.name, b.name));
  if (order === "added") return shown;
  const keyOf = order === "doubt" ? doubtKey : classKey;
  const keyed = shown.map((item) => [item.result ? keyOf(item.result) : Number.MAX_VALUE, item]);
  return keyed.sort((a, b) => a[0] - b[0]).map(([, item]) => item);
}

function tally(values) {
  const counts = new Map();
  for (const value of values) counts.set(value, (counts.get(value) ?? 0) + 1);
  return counts;
}

// A key's whole part is the group, and its fraction the place within it.
const doubtKey = (result) => DOUBT.indexOf(kindOf(result)) + sureness(result) / 2;
const classKey = (result) =>
  result.label === null || result.error
    ? classes.length + DOUBT.indexOf(kindOf(result))
    : classes.indexOf(result.label) + (1 - sureness(result)) / 2;

/** For a mixed image, the mean over its windows: being mixed is not being unsure. */
function sureness(result) {
  const parts = result.verdict === "mixed" ? result.grid.windows : [result];
  const known = parts.filter(({ label }) => label);
  return known.reduce((sum, { label, probabilities }) => sum + probabilities[label] / known.length, 0);
}
