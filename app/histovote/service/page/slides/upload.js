// Sending a slide to the service. Only XMLHttpRequest tells how far an upload has come.

import { address, Failure, failureOf, requestJson, unreachable } from "../client/api.js";
import { keyHeaders } from "../client/key.js";

const MB = 2 ** 20;

/** Resolves with the new job. `onProgress(share)` follows the upload. Throws a Failure. */
export async function uploadSlide(file, query, onProgress, signal) {
  // A browser reports a refusal in the middle of an upload as a lost connection, so the limits are checked first.
  const room = await requestJson("slides", { query: { limit: 1 }, signal });
  const { max_slide_mb: most, used_mb: used, limit_mb: limit } = room;
  const size = `It has ${Math.ceil(file.size / MB).toLocaleString("en")} MB`;
  if (!file.size) throw new Failure("unreadable", "The file is empty. It may not have been copied whole.");
  if (file.size > most * MB) {
    const cure = "Put it in the service's folder of slides, or ask whoever runs the service to raise the limit.";
    throw new Failure("too_large", `${size}, and the service's limit is ${most.toLocaleString("en")} MB. ${cure}`);
  }
  if (file.size > (limit - used) * MB) {
    throw new Failure("workspace_full", `${size}, and the workspace has no room for that. Delete a slide first.`);
  }
  const body = new FormData();
  body.append("file", file, file.name);
  const sending = new XMLHttpRequest();
  sending.open("POST", address("slides", query));
  for (const header of Object.entries(keyHeaders())) sending.setRequestHeader(...header);
  sending.upload.onprogress = ({ loaded, total }) => onProgress(loaded / total);
  signal.throwIfAborted();
  signal.addEventListener("abort", () => sending.abort());
  await new Promise((resolve) => {
    sending.onloadend = resolve;
    sending.send(body);
  });
  if (!sending.status) throw unreachable();
  if (sending.status !== 202) throw failureOf(sending.status, sending.responseText);
  return JSON.parse(sending.responseText);
}
