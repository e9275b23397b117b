// Stepping through a slide's least certain tiles.

import { requestJson } from "../client/api.js";
import { $ } from "../common/dom.js";
import { showProblem } from "../common/problems.js";

const MOST = 500;

/** Starts the list anew, for these answers. `goTo(tile)` shows one. Without answers, the buttons are off. */
export function offerReview(answers, goTo) {
  let rows = null;
  let place = -1;
  const step = async (by) => {
    try {
      rows ??= (await requestJson(`slides/${answers.id}/uncertain`, { query: { limit: MOST } })).tiles;
    } catch (error) {
      return showProblem(error.message, () => step(by));
    }
    place = Math.max(0, Math.min(rows.length - 1, place + by));
    $("review-place").textContent = rows.length ? `${place + 1} of ${rows.length}` : "No tile has a class.";
    if (rows.length) goTo(answers.tiles[rows[place]]);
  };
  $("review-place").textContent = "";
  Object.assign($("review-previous"), { disabled: !answers, onclick: () => step(-1) });
  Object.assign($("review-next"), { disabled: !answers, onclick: () => step(1) });
}
