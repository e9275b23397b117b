// Choosing a slide from the folder that the service was given with --slides.

import { requestJson } from "../client/api.js";
import { closeDialog, openDialog } from "../common/dialog.js";
import { el, link } from "../common/dom.js";
import { withRetry } from "../common/problems.js";

const lastPart = (path) => path.split("/").at(-1);

/** `onChoose(path)` gets the path below that folder. */
export async function browseFolder(onChoose, path = "") {
  const show = (...body) => openDialog(path || "The service's slides", el("div", { class: "card" }, body));
  const entry = (text, onclick) => el("li", {}, link(el("bdi", {}, text), onclick));
  const choose = (file) => {
    closeDialog();
    onChoose(file);
  };
  try {
    const { folders, files } = await requestJson("slide-folder", { query: { path: path || null } });
    const entries = [
      path !== "" && entry("‹ Up", () => browseFolder(onChoose, path.split("/").slice(0, -1).join("/"))),
      folders.map((folder) => entry(`${lastPart(folder)}/`, () => browseFolder(onChoose, folder))),
      files.map((file) => entry(lastPart(file), () => choose(file))),
    ];
    show(el("ul", { class: "entries" }, entries), !files.length && !folders.length && "There is no slide here.");
  } catch (error) {
    show(withRetry(error.message, () => browseFolder(onChoose, path)));
  }
}
