// The model, its version, the fusion rule and the scale.

import { modelPath, requestJson } from "../client/api.js";
import { $, announce, fill, option } from "../common/dom.js";
import { facts } from "../common/facts.js";
import { showProblem } from "../common/problems.js";
import { FUSION, perPixel, refOf, RULES } from "../common/wording.js";

let listing;
let card = null;
/** The rule that the user picked. Until then, each model has its own. */
let rule = null;
/** The last scale that was valid. Null for each file's own. */
let mpp = null;
let published = null;
let asked = 0;
let listeners;

/**
 * Calls `onChoice({card, path, query})` with each new choice that works, and `onWait(true or false)` round the reading
 * of a card. `path` names a version by its number, so that a moved alias can't give one batch two versions' answers.
 */
export async function watchSettings(onChoice, onWait) {
  listeners = { onChoice, onWait };
  $("model").onchange = () => chooseModel($("model").value);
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
  // Training may have published something while the page was in the background.
  window.addEventListener("focus", refreshListing);

  listing = await requestJson("models");
  showModels(listing.default.split("@")[0], null);
  await chooseModel(listing.default);
  $("settings").disabled = false;
}

/** If its card can't be read, the choice stays as it was, and so do the results. */
export async function chooseModel(ref) {
  const turn = ++asked;
  listeners.onWait(true);
  const [found, problem] = await requestJson(modelPath(ref)).then(
    (card) => [card],
    (error) => [null, error],
  );
  if (turn !== asked) return;
  card = found ?? card;
  showProblem(problem?.message, () => chooseModel(ref));
  if (card) showCard();
  else showVersions(null);
  publish();
  listeners.onWait(false);
}

function publish() {
  if (!card) return;
  const query = { fusion: $("fusion").value, mpp: card.mpp === null ? null : mpp };
  const key = JSON.stringify([card.name, card.version, card.digest, query]);
  if (key === published) return;
  published = key;
  listeners.onChoice({ card, path: modelPath(refOf(card)), query });
}

/** The menus stay as they are if the service does not answer. */
export async function refreshListing() {
  const found = await requestJson("models").catch(() => listing);
  const changed = JSON.stringify(found?.models) !== JSON.stringify(listing?.models);
  listing = found;
  if (changed && card) showModels(card.name, card.version);
}

function showModels(chosen, version) {
  const names = new Set([...listing.models.map(({ name }) => name), chosen]);
  fill(
    $("model"),
    [...names].map((name) => option(name)),
  ).value = chosen;
  showVersions(version);
}

function showVersions(chosen) {
  const { versions = [], aliases = {} } = listing.models.find(({ name }) => name === $("model").value) ?? {};
  const options = [...new Set([...versions, chosen ?? []].flat())]
    .sort((a, b) => b - a)
    .map((number) => {
      const names = Object.keys(aliases).filter((alias) => aliases[alias] === number);
      return option(number, names.length ? `${number} (${names.join(", ")})` : String(number));
    });
  fill($("version"), options).value = chosen;
}

function showCard() {
  showModels(card.name, card.version);
  const options = facts.rules.map((name) =>
    Object.assign(option(name, name === card.fusion ? `${name} (default)` : name), { title: `It ${RULES[name]}.` }),
  );
  fill($("fusion"), options).value = rule ?? card.fusion;
  $("mpp").disabled = card.mpp === null;
  $("mpp").placeholder = card.mpp === null ? "not used" : "automatic";
  readMpp();
}

/** Take the scale that was typed, or say why it is none. */
function readMpp() {
  const text = $("mpp").value.trim();
  const typed = text ? Number(text.replace(",", ".")) : null;
  const [least, most] = facts.mppRange;
  const valid = typed === null || (typed >= least && typed <= most);
  if (valid) mpp = typed;
  const wrong = !valid && !$("mpp").disabled;
  const message =
    `µm per pixel must be a number from ${least} to ${most}: about 0.5 for a 20x scan, and 0.25 for 40x. ` +
    `The page still uses ${mpp === null ? "each file's own scale" : perPixel(mpp)}.`;
  $("mpp").setAttribute("aria-invalid", wrong);
  announce("mpp-problem", wrong ? message : null);
}
