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
  fill($("problem"), message && withRetry(message, retry && again)).hidden = !message;
}
