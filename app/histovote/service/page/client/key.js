// The API key: asked for when the service wants one, and kept for this tab only.

import { $ } from "../common/dom.js";

const SLOT = `histovote-key:${location.pathname}`;
let key = null;
let asking = null;

// A browser that blocks storage throws. The key then lasts until the page is reloaded.
try {
  key = sessionStorage.getItem(SLOT);
} catch {}

export const keyHeaders = () => (key === null ? {} : { "X-API-Key": key });

/** Resolves once there is a key other than the one in these `headers`. Requests that fail together ask once. */
export async function askForKey(headers) {
  const refused = headers["X-API-Key"] ?? null;
  if (refused !== key) return;
  asking ??= ask(refused !== null);
  await asking;
  asking = null;
}

function ask(wasWrong) {
  const dialog = $("key-dialog");
  $("key-problem").textContent = wasWrong ? "The service did not accept that key." : "";
  $("key").value = "";
  dialog.showModal();
  // Nothing works without the key, so Escape doesn't dismiss the question.
  dialog.onclose = () => asking && dialog.showModal();
  return new Promise((resolve) => {
    dialog.onsubmit = (event) => {
      event.preventDefault();
      key = $("key").value.trim();
      try {
        sessionStorage.setItem(SLOT, key);
      } catch {}
      dialog.close();
      resolve();
    };
  });
}
