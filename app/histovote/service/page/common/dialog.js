// The page's one dialog for reading and choosing.

import { $, fill } from "./dom.js";

export const closeDialog = () => $("about").close();

export function openDialog(title, body) {
  $("about-title").textContent = title;
  fill($("about-body"), body);
  if (!$("about").open) $("about").showModal();
}

$("about-close").onclick = closeDialog;
