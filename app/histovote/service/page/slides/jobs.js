// What the page says of a slide's job, and asks of one.

import { percent, refOf } from "../common/wording.js";

export const isActive = ({ state }) => state === "queued" || state === "running";

export const slideView = (id) => `slide/${id}`;

/** The query that scans a slide with the top bar's choice, or with the service's defaults while there is none. */
export const scanQuery = (choice) => (choice ? { model: refOf(choice.card), ...choice.query } : {});

export function stateOf({ state, progress, error }) {
  if (state === "running")
    return progress.total ? `Scanning: ${percent(progress.done / progress.total)}` : "Finding the tissue";
  if (state === "failed") return error.code === "cancelled" ? "Cancelled" : "Failed";
  return state === "done" ? "Scanned" : "Waiting";
}
