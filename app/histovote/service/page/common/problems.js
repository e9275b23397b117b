// Saying what went wrong, with a way to try again.

import { $, el, fill, link } from "./dom.js";

/** The service's message in the page's words. Its advice on an option goes, since the page has a control for that. */
export const plain = (message) =>
  message
    .split(/(?<=\.) (?=[A-Z`])/)
    .filter((sentence, number) => !number || !/`(mpp|tile_mpp|labels|revision)`/.test(sentence))
    .join(" ")
    .replace(/`([^`]*)`/g, "“$1”")
    .replace(/(?<![\w-])mpp\b/g, "µm per pixel");

/** A remark of the service's, which may lack its capital and its stop. */
export const sentence = (text) =>
  plain(text)
    .replace(/^./, (first) => first.toUpperCase())
    .replace(/(?<![.!?])$/, ".");

export const withRetry = (message, retry) => [plain(message), retry && [" ", link("Try again", () => retry())]];

export const warning = (text) => el("p", { class: "warning" }, plain(text));

/** Show a problem, or hide it if there is none. Its `place` is the top of the page, unless another id is given. */
export function showProblem(message, retry, place = "problem") {
  const hide = () => showProblem(null, null, place);
  const again = () => {
    hide();
    retry();
  };
  const dismiss = el("button", { class: "link dismiss", onclick: hide }, "Dismiss");
  fill($(place), message && [withRetry(message, retry && again), dismiss]).hidden = !message;
  if (message) $(place).scrollIntoView({ block: "nearest" });
}

/** Do what the user asked for. Its failure is shown until something else is asked for. */
export async function attempt(action, place = $("about").open ? "about-problem" : "problem") {
  for (const each of ["problem", place]) showProblem(null, null, each);
  try {
    await action();
  } catch (error) {
    showProblem(error.message, error.mayPass && (() => attempt(action, place)), place);
  }
}
