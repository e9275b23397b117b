// Scales: reading one that was typed, asking for one, and the length of a scale bar.

import { el } from "./dom.js";
import { facts } from "./facts.js";

export const SCALE_HINT = "about 0.5 for a 20x scan, and 0.25 for 40x";
/** No slide has pixels this large, and no scanner an objective much weaker. */
const LEAST_MAGNIFICATION = 10;

/** `{mpp, note}` or `{problem}`. `mpp` is null for no text. A magnification, such as `20` or `40x`, is converted. */
export function parseScale(text) {
  const bare = text.normalize("NFKC").replace(/\s/g, "").replace(",", ".");
  if (!bare) return { mpp: null };
  const number = Number(bare.replace(/^[x×]|[x×]$|[uμ]m(\/(px|pixel))?$/i, ""));
  const magnified = /^[x×]|\d[x×]$/i.test(bare) || (Number(bare) >= LEAST_MAGNIFICATION && number <= 100);
  const mpp = magnified ? Number((10 / number).toPrecision(3)) : number;
  const [least, most] = facts.mppRange;
  if (!(mpp >= least && mpp <= most)) {
    return { problem: `µm per pixel must be a number from ${least} to ${most}: ${SCALE_HINT}.` };
  }
  return { mpp, note: magnified ? `${number}x is a magnification, and is taken as ${mpp} µm per pixel.` : null };
}

/** A field and its button. `onScale({mpp, note})` gets each valid scale. Without an `empty` text, one is required. */
export function scaleForm(name, button, onScale, { value, empty } = {}) {
  const placeholder = empty ?? "0.5, or 20x";
  const input = el("input", { value, placeholder, required: !empty, autocomplete: "off", title: SCALE_HINT });
  input.oninput = () => input.setCustomValidity(parseScale(input.value).problem ?? "");
  const onsubmit = (event) => {
    event.preventDefault();
    onScale(parseScale(input.value));
  };
  return el("form", { class: "row field", onsubmit }, el("label", {}, name, input), el("button", {}, button));
}

/** `{microns, text}`: a round length of at most `most` micrometres. */
export function roundLength(most) {
  const power = 10 ** Math.floor(Math.log10(most));
  const microns = Number((([5, 2].find((first) => first * power <= most) ?? 1) * power).toPrecision(1));
  return { microns, text: microns >= 1000 ? `${microns / 1000} mm` : `${microns} µm` };
}
