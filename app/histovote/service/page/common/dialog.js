// The page's one dialog for reading and choosing.

import { $, fill } from "./dom.js";
import { showProblem } from "./problems.js";

let shown = new AbortController();

export const closeDialog = () => $("about").close();

/** Returns a signal, which aborts when the dialog is closed or shows something else. */
export function openDialog(title, body) {
  shown.abort();
  shown = new AbortController();
  $("about-title").textContent = title;
  showProblem(null, null, "about-problem");
  fill($("about-body"), body);
  if (!$("about").open) $("about").showModal();
  return shown.signal;
}

$("about-close").onclick = closeDialog;
$("about").onclose = () => $("about").open || shown.abort();
