// The top bar: the model, its version, the fusion rule and the images' scale.

import { modelPath, requestJson } from "../client/api.js";
import { follow } from "../client/workspace.js";
import { $, announce, option, redraw } from "../common/dom.js";
import { facts } from "../common/facts.js";
import { attempt } from "../common/problems.js";
import { parseScale } from "../common/scale.js";
import { FUSION, isSlideModel, perPixel, refOf, RULES } from "../common/wording.js";

let listing;
let card = null;
/** What the user picked. Until then the page follows the service's default, and each model has its own rule. */
let picked = null;
let rule = null;
/** The last scale that was valid. Null for each file's own. */
let mpp = null;
let published = null;
let asked = 0;
let listeners;

/**
 * Calls `onChoice({card, path, query, mpp, key})` with each new choice that works, and `onWait(true or false)` round
 * the reading of a card. `path` names a version by its number, so that a moved alias can't give one batch two versions'
 * answers.
 */
export async function watchSettings(onChoice, onWait) {
  listeners = { onChoice, onWait };
  $("model").onchange = () => chooseModel(usualVersion($("model").value));
  $("version").onchange = () => chooseModel(`${$("model").value}@${$("version").value}`);
  $("fusion").onchange = () => {
    rule = $("fusion").value;
    publish();
  };
  $("mpp").onchange = () => {
    readMpp();
    publish();
  };
  $("fusion").title = FUSION;
  listing = await requestJson("models");
  showModels(listing.default.split("@")[0], null);
  await chooseModel(null);
  $("settings").disabled = false;
  // The command line can publish versions too, and no revision tells of those.
  window.addEventListener("focus", () => readListing().catch(() => {}));
  if (facts.workspace) follow(readListing);
}

/** The version that answers when no model is named. */
function defaultRef() {
  const served = listing.serving.find(({ ref }) => ref === listing.default);
  return served ? refOf(served) : listing.default;
}

const entryOf = (name) => listing.models.find((each) => each.name === name);

export const answersForSlides = (name) => isSlideModel(entryOf(name));

/** The one that the model's bare name stands for. For a corrected model, that is its latest. */
function usualVersion(name) {
  const number = entryOf(name)?.aliases.default;
  return number ? `${name}@${number}` : name;
}

/** Null goes back to following the default. */
export const chooseModel = (ref) => attempt(() => readCard(ref));

async function readListing() {
  const before = picked;
  listing = await requestJson("models");
  if (!card || picked !== before) return;
  const removed = !entryOf(card.name)?.versions.includes(card.version);
  if (picked ? removed : refOf(card) !== defaultRef()) await readCard(null);
  else showModels(card.name, card.version);
}

/** If it can't be read, the choice stays as it was, and so do the results. */
async function readCard(ref) {
  const [turn, before] = [++asked, picked];
  picked = ref;
  listeners.onWait(true);
  try {
    const found = await requestJson(modelPath(ref ?? defaultRef()));
    if (turn === asked) card = found;
  } catch (error) {
    if (turn !== asked) return;
    picked = before;
    throw error;
  } finally {
    if (turn === asked) {
      if (card) showCard();
      else showModels($("model").value, null);
      publish();
      listeners.onWait(false);
    }
  }
}

function publish() {
  if (!card) return;
  const query = isSlideModel(card) ? {} : { fusion: $("fusion").value, mpp: card.mpp ? mpp : null };
  const key = JSON.stringify([card.name, card.version, card.digest, query]);
  if (key === published) return;
  published = key;
  listeners.onChoice({ card, path: modelPath(refOf(card)), query, mpp, key });
}

function offer(id, choices, chosen) {
  redraw($(id), choices, () => choices.map(([value, text]) => option(value, text)));
  $(id).value = chosen;
}

function showModels(name, version) {
  const names = [...new Set([...listing.models.map((each) => each.name), name])];
  offer(
    "model",
    names.map((each) => [each]),
    name,
  );
  const { versions = [], aliases = {} } = entryOf(name) ?? {};
  const describe = (number) => {
    // A registry's alias `default` is only what a bare name stands for, so the page doesn't call it that.
    const marks = Object.keys(aliases).filter((alias) => alias !== "default" && aliases[alias] === number);
    if (`${name}@${number}` === defaultRef()) marks.unshift("default");
    return [number, marks.length ? `${number} (${marks.join(", ")})` : String(number)];
  };
  const numbers = [...new Set([...versions, version ?? []].flat())].sort((a, b) => b - a);
  offer("version", numbers.map(describe), version);
}

function showCard() {
  showModels(card.name, card.version);
  const rules = facts.rules.map((name) => [name, name === card.fusion ? `${name} (its own)` : name]);
  offer("fusion", rules, isSlideModel(card) ? "" : (rule ?? card.fusion));
  for (const each of $("fusion").options) each.title = `It ${RULES[each.value]}.`;
  $("fusion").disabled = isSlideModel(card);
  $("mpp").disabled = !card.mpp;
  $("mpp").placeholder = card.mpp ? "automatic" : "not used";
  readMpp();
}

/** Take the scale that was typed, or say why it is none. */
function readMpp() {
  const typed = parseScale($("mpp").value);
  if (!typed.problem) mpp = typed.mpp;
  const wrong = Boolean(typed.problem) && !$("mpp").disabled;
  const inUse = mpp === null ? "each file's own scale" : perPixel(mpp);
  $("mpp").setAttribute("aria-invalid", wrong);
  announce("mpp-problem", wrong ? `${typed.problem} The page still uses ${inUse}.` : null);
  announce("mpp-note", typed.note);
}
