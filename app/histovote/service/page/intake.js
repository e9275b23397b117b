// Dropped, pasted and picked files. A file that was chosen by itself is always tried; a folder is searched for images.

import { $ } from "./dom.js";
import { facts } from "./facts.js";

export const byName = new Intl.Collator(undefined, { numeric: true }).compare;

/** Calls `add(files, skipped)`: each `{name, file}`, and how many files of a folder were not images or not readable. */
export function takeFiles(add) {
  const deliver = (found) => {
    const files = found.filter(({ name, file, inFolder }) => file && (!inFolder || isImage(name)));
    add(
      files.sort((a, b) => byName(a.name, b.name)),
      found.length - files.length,
    );
  };
  for (const id of ["files", "folder"]) {
    $(`pick-${id}`).disabled = false;
    $(`pick-${id}`).onclick = () => $(id).click();
    $(id).onchange = () => {
      const found = [...$(id).files].map(named);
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
const isImage = (name) => facts.suffixes.some((suffix) => name.toLowerCase().endsWith(suffix));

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
