// Which images the gallery shows, and in what order.

import { sign } from "../common/colours.js";
import { $, el, fill, option } from "../common/dom.js";
import { byName, classesOf, count, kindOf, VERDICTS } from "../common/wording.js";

const DOUBT = ["uncertain", "mixed", "confident", "rejected", "error"];
let verdict = null;
let classes = [];
const buttons = new Map();

const chosenClass = () => classes[$("class-filter").selectedIndex - 1];

/** `onChange(keepSelection)` follows each change by the user. */
export function watchFilters(onChange) {
  for (const [kind, { name }] of Object.entries(VERDICTS)) {
    const onclick = () => {
      verdict = verdict === kind ? null : kind;
      onChange(false);
    };
    buttons.set(kind, el("button", { class: "pill", onclick }, sign(kind), `${name} `, el("span")));
  }
  fill($("verdicts"), [...buttons.values()]);
  $("class-filter").onchange = $("order").onchange = () => onChange(false);
  $("show-all").onclick = () => {
    clearFilters();
    $("class-filter").focus();
    onChange(true);
  };
}

export function clearFilters() {
  verdict = null;
  $("class-filter").value = "";
}

/** A model's classes to choose from. The chosen one stays, if the model has it. */
export function offerClasses(names) {
  const chosen = chosenClass();
  classes = names;
  const options = classes.map((name, number) => option(number, name));
  fill($("class-filter"), option("", "All classes"), options).selectedIndex = classes.indexOf(chosen) + 1;
}

/** The items to show, in order. It also brings the filters' counts up to date, and says if they hide `selected`. */
export function arrange(items, selected) {
  const done = items.filter(({ result }) => result);
  showCounts(done.map(({ result }) => result));
  const label = chosenClass();
  const matches = ({ result }) =>
    (!verdict || kindOf(result) === verdict) && (!label || classesOf(result).includes(label));
  const shown = verdict || label ? done.filter(matches) : [...items];
  const hides = selected?.result && !matches(selected) ? `, without ${selected.file.name}` : "";
  $("filtered").hidden = !verdict && !label;
  $("filtered").firstChild.textContent =
    `Showing ${shown.length.toLocaleString("en")} of ${count(items.length, "image")}${hides}.`;
  return sort(shown, $("order").value);
}

function showCounts(results) {
  const kinds = tally(results.map(kindOf));
  for (const [kind, button] of buttons) {
    button.hidden = !kinds.has(kind) && kind !== verdict;
    button.setAttribute("aria-pressed", kind === verdict);
    button.lastChild.textContent = (kinds.get(kind) ?? 0).toLocaleString("en");
  }
  const labels = tally(results.flatMap(classesOf));
  classes.forEach((name, number) => {
    $("class-filter").options[number + 1].textContent = `${name}: ${count(labels.get(name) ?? 0, "image")}`;
  });
}

function tally(values) {
  const counts = new Map();
  for (const value of values) counts.set(value, (counts.get(value) ?? 0) + 1);
  return counts;
}

function sort(items, order) {
  if (order === "added") return items;
  if (order === "name") return items.sort((a, b) => byName(a.name, b.name));
  const keyOf = order === "doubt" ? doubtKey : classKey;
  const keyed = items.map((item) => [item.result ? keyOf(item.result) : Number.MAX_VALUE, item]);
  return keyed.sort((a, b) => a[0] - b[0]).map(([, item]) => item);
}

// A key's whole part is the group, and its fraction the place within it.
const doubtKey = (result) => DOUBT.indexOf(kindOf(result)) + topProbability(result) / 2;
const classKey = (result) =>
  result.label
    ? classes.indexOf(result.label) + (1 - topProbability(result)) / 2
    : classes.length + DOUBT.indexOf(kindOf(result));

/** For a mixed image, the mean over its windows: being mixed is not being unsure. */
function topProbability(result) {
  const parts = result.verdict === "mixed" ? result.grid.windows : [result];
  const known = parts.filter(({ label }) => label);
  return known.reduce((sum, { label, probabilities }) => sum + probabilities[label] / known.length, 0);
}
