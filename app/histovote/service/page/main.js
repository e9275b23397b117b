// The wiring between the page's parts.

import { addImages, classifyWith, holdDownload } from "./gallery/images.js";
import { takeFiles } from "./intake/files.js";
import { showAbout } from "./model/about.js";
import { watchSettings } from "./model/settings.js";

// A press can put another button under the pointer, and the second half of a double click is not meant for that one.
let clicked = null;
const ignoreStrayClick = (event) => {
  const button = event.target.closest("button");
  if (event.detail < 2) clicked = button;
  else if (button && button !== clicked) event.stopPropagation();
};
document.addEventListener("click", ignoreStrayClick, { capture: true });

takeFiles(addImages);
await watchSettings((choice) => {
  showAbout(choice);
  classifyWith(choice);
}, holdDownload);
