// The entry point. The first request also settles the API key.

import { requestJson } from "./api.js";
import { announce } from "./dom.js";
import { facts } from "./facts.js";

try {
  Object.assign(facts, await requestJson("page"));
  await import("./main.js");
} catch (error) {
  announce("problem", `The page could not start: reload it. ${error.message}`);
}
