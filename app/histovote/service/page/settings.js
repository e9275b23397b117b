// The model, its version, the fusion rule and the scale.

import { modelPath, requestJson } from "./api.js";
import { $, announce, fill, option } from "./dom.js";
import { facts } from "./facts.js";

let listing;
let card;
let asked = 0;

/**
 * Calls `apply({card, path, query})` with each new choice, or with null while there is none that works.
 * `path` names a version by its number, so that a moved alias can't give one batch two versions' answers.
 */
export async function watchSettings(apply) {
  const publish = () => {
    const mpp = readMpp();
    if (!card || mpp === undefined) return apply(null);
    apply({ card, path: modelPath(`${card.name}@${card.version}`), query: { fusion: $("fusion").value, mpp } });
  };
  const choose = async (ref) => {
    const turn = ++asked;
    card = null;
    apply(null);
    const [found, problem] = await requestJson(modelPath(ref)).then(
      (card) => [card],
      (error) => [null, error],
    );
    if (turn !== asked) return;
    card = found;
    announce("problem", problem?.message);
    if (card) showCard();
    else if (!ref.includes("@")) showVersions(null);
    publish();
  };
  $("model").onchange = () => choose($("model").value);
  $("version").onchange = () => choose(`${$("model").value}@${$("version").value}`);
  $("fusion").onchange = $("mpp").onchange = publish;
  // Training may have published something while the page was in the background.
  window.addEventListener("focus", () => refreshListing().catch(() => {}));

  await refreshListing();
  showModels(listing.default.split("@")[0], null);
  await choose(listing.default);
  $("settings").disabled = false;
}

async function refreshListing() {
  const found = await requestJson("models");
  const changed = JSON.stringify(found.models) !== JSON.stringify(listing?.models);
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
  const options = facts.rules.map((rule) => option(rule, rule === card.fusion ? `${rule} (default)` : rule));
  fill($("fusion"), options).value = card.fusion;
  $("mpp").disabled = card.mpp === null;
  $("mpp").placeholder = card.mpp === null ? "not used" : "automatic";
}

/** A number, null for the files' own scale, or undefined if the text is no scale. */
function readMpp() {
  const text = $("mpp").disabled ? "" : $("mpp").value.trim();
  const mpp = text ? Number(text.replace(",", ".")) : null;
  const [least, most] = facts.mppRange;
  const valid = mpp === null || (mpp >= least && mpp <= most);
  $("mpp").setAttribute("aria-invalid", !valid);
  const advice = "A 20x scan is about 0.5, and a 40x scan about 0.25. Leave it empty to use each file's own scale.";
  announce("mpp-problem", valid ? null : `µm per pixel must be a number from ${least} to ${most}. ${advice}`);
  return valid ? mpp : undefined;
}
