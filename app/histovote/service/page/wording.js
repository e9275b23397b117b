// Results in plain words.

export const VERDICTS = {
  confident: { name: "Confident", sign: "✓" },
  uncertain: { name: "Uncertain", sign: "?" },
  mixed: { name: "Mixed", sign: "◧" },
  rejected: { name: "Rejected", sign: "–" },
  error: { name: "Failed", sign: "!" },
};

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

const listed = (names, type) => new Intl.ListFormat("en", { type }).format(names);

export function headline(result) {
  if (result.error) return "This file could not be classified";
  if (result.verdict === "rejected") return "Unlike the tissue that this model knows";
  if (result.verdict === "mixed") return "More than one kind of tissue";
  if (result.verdict === "confident") return result.label;
  const others = result.plausible?.slice(1) ?? [];
  const rivals = others.length > 3 ? `one of ${others.length} other classes` : listed(others, "disjunction");
  return `Most likely ${result.label}${others.length ? `, but could be ${rivals}` : ""}`;
}

export function explanation(result) {
  if (result.error) return result.error.message.replace(/`([^`]*)`/g, "“$1”");
  if (result.verdict === "rejected") return `${result.reason} No class is given.`;
  if (result.verdict === "mixed") return `No one class fits the whole. By area: ${makeUp(result.composition)}.`;
  const likelihood = chance(result.probabilities[result.label]);
  if (!result.plausible) {
    return `Probability ${likelihood}. ${agreement(result)} This model had too few calibration tiles to be confident of any image: see its card.`;
  }
  const alone = result.verdict === "confident" ? ", and no other class is plausible" : "";
  return `Probability ${likelihood}${alone}. ${agreement(result)}`;
}

function makeUp(composition) {
  const parts = ranked(composition)
    .filter(([, share]) => share > 0)
    .map(([name, share]) => `${percent(share)} ${name}`);
  return listed(parts.length > 4 ? [...parts.slice(0, 3), "others"] : parts, "conjunction");
}

function agreement(result) {
  const members = Object.values(result.members);
  const votes = members.filter((member) => !member.abstained);
  const agreeing = votes.filter(({ label }) => label === result.label).length;
  if (members.length === 1) return "";
  if (!votes.length) return "No member has an opinion on it.";
  if (votes.length < members.length) return `Of the members with an opinion, ${agreeing} of ${votes.length} voted for it.`;
  if (agreeing === votes.length) return `${votes.length === 2 ? "Both" : `All ${votes.length}`} members agree.`;
  return `${agreeing} of ${votes.length} members voted for it.`;
}

export function scaleNote({ mpp, source, windows }) {
  const cover = windows > 1 ? ` Covered by ${count(windows, "window")}.` : "";
  if (source === "none") return "This model has no fixed scale, so the whole image was resized to one tile.";
  const scale = `${Number(mpp.toPrecision(3))} µm per pixel`;
  if (source === "assumed")
    return `The file gives no scale, so ${scale} was assumed. If that is wrong, set it above.${cover}`;
  return `${scale}, ${source === "file" ? "from the file" : "as you set it"}.${cover}`;
}
