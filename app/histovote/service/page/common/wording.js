// Results in plain words.

import { plain } from "./problems.js";

export const VERDICTS = {
  confident: { name: "Confident", sign: "✓" },
  uncertain: { name: "Uncertain", sign: "?" },
  mixed: { name: "Mixed", sign: "◧" },
  rejected: { name: "Rejected", sign: "–" },
  error: { name: "Failed", sign: "!" },
};

export const FUSION = "A model is several classifiers, its members. A fusion rule combines their answers into one.";

export const RULES = {
  product: "multiplies their probabilities, so a class needs every member's support",
  mean: "averages their probabilities",
  majority: "gives each member one vote",
};

export const refOf = ({ name, version }) => `${name}@${version}`;

/** Of a card, an entry in the list of models, or a slide's summary. */
export const isSlideModel = (described) => described?.kind === "slide";

export const kindOf = (result) => result.verdict ?? "error";

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

/** Rounding never makes a probability look certain, or impossible. */
export function percent(share) {
  if (share > 0 && share < 0.005) return "<1%";
  if (share < 1 && share >= 0.995) return ">99%";
  return `${Math.round(share * 100)}%`;
}

/** A calibrated probability, which is below 1 even where its digits ran out. */
export const chance = (probability) => percent(Math.min(probability, 0.999));

/** `[class, value]` pairs, the largest first. */
export const ranked = (values) => Object.entries(values).sort((a, b) => b[1] - a[1]);

export const byName = new Intl.Collator(undefined, { numeric: true }).compare;

export const listed = (names, type) => new Intl.ListFormat("en", { type }).format(names);

/** A region is an image of several tiles. Its answer is about its tissue. */
export const isRegion = (result) => typeof result.rejected_share === "number";

/** The classes that an image is found under: its label, or all that a mixed one has. */
export const classesOf = (result) =>
  result.verdict === "mixed" ? present(result.composition).map(([name]) => name) : result.label ? [result.label] : [];

export const present = (composition) => ranked(composition).filter(([, share]) => share > 0);

export function headline(result) {
  if (result.error) return "This file could not be classified";
  if (result.verdict === "rejected") return "Unlike the tissue that this model knows";
  if (result.verdict === "mixed") return "More than one kind of tissue";
  return result.verdict === "confident" ? result.label : `Most likely ${result.label}${rivals(result)}`;
}

function rivals({ plausible }) {
  const others = plausible?.slice(1) ?? [];
  if (!others.length) return "";
  return `, but could be ${others.length > 3 ? `one of ${others.length} other classes` : listed(others, "disjunction")}`;
}

export function explanation(result) {
  const { error, verdict, reason, label, plausible } = result;
  if (error) return plain(error.message);
  if (verdict === "rejected") return `${reason} No class is given.`;
  const sentences = [reason];
  if (label) {
    const averaged = isRegion(result) ? ", averaged over its windows" : "";
    const alone = verdict === "confident" && !isRegion(result) ? ", and no other class is plausible" : "";
    sentences.push(`Probability ${chance(result.probabilities[label])}${averaged}${alone}.`, agreement(result));
  }
  if (isRegion(result)) {
    sentences.push(verdict === "confident" && "No window is confident of another tissue.", byArea(result));
  }
  if (!plausible)
    sentences.push("This model had too few calibration tiles to be confident of any image: see its card.");
  return sentences.filter(Boolean).join(" ");
}

export function byArea({ composition, rejected_share: unread }) {
  const parts = present(composition).map(([name, share]) => `${percent(share)} ${name}`);
  return `${unread ? "Of the area that was read" : "By area"}: ${listed(parts.length > 4 ? [...parts.slice(0, 3), "others"] : parts, "conjunction")}.`;
}

/** One line for a region's window or a slide's tile. `probability` is that of its label. */
export function tileAnswer({ verdict, label, probability, plausible, reason }) {
  if (verdict === "rejected") return `rejected. ${reason ?? ""}`.trim();
  return `${label}, ${chance(probability)}, ${verdict}${rivals({ plausible })}. ${reason ?? ""}`.trim();
}

function agreement(result) {
  const members = Object.values(result.members);
  const votes = members.filter((member) => !member.abstained);
  const agreeing = votes.filter(({ label }) => label === result.label).length;
  if (members.length === 1) return "";
  if (!votes.length) return "No member has an opinion on it.";
  // Each window has a vote of its own, and a member's answer is its mean over them. The two can differ.
  if (result.scale.windows > 1 && agreeing < votes.length) {
    const windows = count(result.scale.windows, "window");
    return agreeing
      ? `Averaged over its ${windows}, ${agreeing} of ${votes.length} members put it first.`
      : `It leads window by window, though no member's average over the ${windows} puts it first.`;
  }
  if (votes.length < members.length)
    return `Of the members with an opinion, ${agreeing} of ${votes.length} voted for it.`;
  if (agreeing === votes.length) return `${votes.length === 2 ? "Both" : `All ${votes.length}`} members agree.`;
  return `${agreeing} of ${votes.length} members voted for it.`;
}

export const perPixel = (mpp) => `${Number(mpp.toPrecision(3))} µm per pixel`;

export function scaleNote({ mpp, source, windows }) {
  const cover = windows > 1 ? ` It was classified in ${count(windows, "window")}, each the size of a tile.` : "";
  if (source === "none") return "This model has no fixed scale, so the whole image was resized to one tile.";
  const scale = perPixel(mpp);
  if (source === "assumed")
    return `The file gives no scale, so ${scale} was assumed. If that is wrong, set it above.${cover}`;
  return `${scale}, ${source === "file" ? "from the file" : "as you set it"}.${cover}`;
}

/** What the command line says of a batch's assumed scale. Null if none was assumed. */
export function assumedScale(results) {
  const assumed = results.filter(({ scale }) => scale?.source === "assumed");
  if (!assumed.length) return null;
  const images = `${count(assumed.length, "image")} ${assumed.length === 1 ? "gives" : "give"}`;
  return `${images} no scale, so ${perPixel(assumed[0].scale.mpp)} was assumed. If that is wrong, set it above.`;
}
