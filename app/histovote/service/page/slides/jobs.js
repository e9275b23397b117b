// What the page says of a slide's job, and asks of one.

import { percent, refOf } from "../common/wording.js";

export const isActive = ({ state }) => state === "queued" || state === "running";

export const slideView = (id) => `slide/${id}`;

/** The top bar's model and rule, or the service's defaults while there are none. Its scale is for images alone. */
export const scanQuery = (choice) => (choice ? { model: refOf(choice.card), fusion: choice.query.fusion } : {});

export function stateOf({ state, progress, error }) {
  if (state === "running") {
    if (!progress.total) return "Finding the tissue";
    return progress.done < progress.total ? `Scanning: ${percent(progress.done / progress.total)}` : "Measuring";
  }
  if (state !== "failed") return state === "done" ? "Scanned" : "Waiting";
  return { cancelled: "Cancelled", no_mpp: "Needs its scale" }[error.code] ?? "Failed";
}

/** A model that was trained without a scale needs one before it can scan a slide. */
export const NO_MODEL_SCALE = "This model does not know the scale of the tiles that it was trained on.";
export const MODEL_SCALE = "The training tiles' µm per pixel";
