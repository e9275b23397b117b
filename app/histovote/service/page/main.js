// The wiring between the page's parts.

import { watchWorkspace } from "./client/workspace.js";
import { facts } from "./common/facts.js";
import { followLabels } from "./corrections/labels.js";
import { correctModel } from "./corrections/panel.js";
import { watchTraining } from "./corrections/training.js";
import { addImages, classifyWith, holdDownload } from "./gallery/images.js";
import { takeFiles } from "./intake/files.js";
import { showAbout } from "./model/about.js";
import { watchSettings } from "./model/settings.js";
import { addSlides, scanWith, startSlides } from "./slides/slides.js";

// A press can put another button under the pointer, and the second half of a double click is not meant for that one.
let clicked = null;
const ignoreStrayClick = (event) => {
  const button = event.target.closest("button");
  if (event.detail < 2) clicked = button;
  else if (button && button !== clicked) event.stopPropagation();
};
document.addEventListener("click", ignoreStrayClick, { capture: true });

document.body.classList.toggle("has-workspace", facts.workspace);
takeFiles(addImages, addSlides);
await watchSettings((choice) => {
  showAbout(choice);
  classifyWith(choice);
  scanWith(choice);
  correctModel(choice.card);
}, holdDownload);

if (facts.workspace) {
  startSlides();
  watchTraining();
  followLabels();
  watchWorkspace();
}
