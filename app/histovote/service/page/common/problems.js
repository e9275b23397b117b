// Saying what went wrong, with a way to try again.

import { $, el, fill } from "./dom.js";

/** The service's messages mark commands as Markdown does. */
export const plain = (message) => message.replace(/`([^`]*)`/g, "“$1”");

export const withRetry = (message, retry) => [
  plain(message),
  retry && [" ", el("button", { class: "link", onclick: () => retry() }, "Try again")],
];

/** Show a problem at the top of the page, or hide it if there is none. */
export function showProblem(message, retry) {
  const again = () => {
    showProblem(null);
    retry();
  };
  const dismiss = el("button", { class: "link dismiss", onclick: () => showProblem(null) }, "Dismiss");
  fill($("problem"), message && [withRetry(message, retry && again), dismiss]).hidden = !message;
}
