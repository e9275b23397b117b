// The notice that shows while the service is busy, slow or lost.

import { $, fill } from "../common/dom.js";
import { withRetry } from "../common/problems.js";

const MESSAGES = {
  lost: "The service does not answer, so the page may be out of date. It will keep trying.",
  busy: "The service is busy. The page will keep trying.",
  slow: "The service is slow to answer. You can wait, or ask it again.",
};

const delays = new Set();
let shown = null;

/** Show that a request is `busy`, `slow` or `lost`, until the function that this returns is called. */
export function noteDelay(kind, retry) {
  const delay = { kind, retry };
  delays.add(delay);
  draw();
  return () => {
    delays.delete(delay);
    draw();
  };
}

function draw() {
  const kind = ["slow", "busy", "lost"].find((each) => [...delays].some((delay) => delay.kind === each));
  if (kind === shown) return;
  shown = kind;
  const retry = () => [...delays].forEach((delay) => delay.retry?.());
  fill($("delay"), kind && withRetry(MESSAGES[kind], kind === "slow" && retry));
}
