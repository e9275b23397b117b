// Dropped, pasted and picked files.

import { $ } from "../common/dom.js";
import { facts } from "../common/facts.js";
import { closeView } from "../common/views.js";
import { byName } from "../common/wording.js";
import { showLeftOut, sortFiles } from "./sorting.js";

/** Calls `addImages` with a list of `{name, file}`, and `addSlides` with files and whether they came alone. */
export function takeFiles(addImages, addSlides) {
  const deliver = async (found) => {
    const { images, slides, leftOut } = await sortFiles(found.sort((a, b) => byName(a.name, b.name)));
    showLeftOut(leftOut, !found.length);
    if (leftOut.length && !images.length) {
      closeView();
      $("skipped").scrollIntoView({ block: "nearest" });
    }
    if (images.length) addImages(images);
    addSlides(
      slides.map(({ file }) => file),
      !images.length && !leftOut.length,
    );
  };
  for (const id of ["files", "folder", "slide-file"]) {
    $(`pick-${id}`).disabled = false;
    $(`pick-${id}`).onclick = () => $(id).click();
    $(id).onchange = () => {
      const found = [...$(id).files].map((file) => ({ ...named(file), asSlide: id === "slide-file" }));
      $(id).value = "";
      deliver(found.filter(({ name }) => !name.split("/").slice(1).some(isJunk)));
    };
  }
  const transfer = async (event, data) => {
    const items = [...data.items].filter((item) => item.kind === "file");
    if (!items.length) return;
    event.preventDefault();
    // The items are emptied as soon as this handler first waits.
    const taken = items.map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
    const found = taken.map(([entry, file]) => (entry?.isDirectory ? search(entry) : named(file)));
    deliver((await Promise.all(found)).flat());
  };
  document.addEventListener("paste", (event) => transfer(event, event.clipboardData));
  document.addEventListener("drop", (event) => {
    markTarget(false);
    transfer(event, event.dataTransfer);
  });
  document.addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    markTarget(true);
  });
  document.addEventListener("dragleave", (event) => event.relatedTarget || markTarget(false));
}

const markTarget = (on) => document.body.classList.toggle("dropping", on);
const named = (file) => ({ name: file.webkitRelativePath || file.name, file, inFolder: !!file.webkitRelativePath });
const isJunk = (name) => name.startsWith(".") || facts.systemFolders.includes(name.toLowerCase());

/** Every file below a dropped folder. One that can't be read has no `file`. */
async function search(entry) {
  const found = { name: entry.fullPath.slice(1), file: null, inFolder: true };
  try {
    if (entry.isFile) return [{ ...found, file: await new Promise((...ends) => entry.file(...ends)) }];
    const reader = entry.createReader();
    const entries = [];
    // A reader gives a hundred entries at a time.
    for (let some; (some = await new Promise((...ends) => reader.readEntries(...ends))).length;) entries.push(...some);
    return (await Promise.all(entries.filter(({ name }) => !isJunk(name)).map(search))).flat();
  } catch {
    return [found];
  }
}
