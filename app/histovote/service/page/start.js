// The entry point. The first request also settles the API key.

import { requestJson } from "./client/api.js";
import { facts } from "./common/facts.js";
import { showProblem } from "./common/problems.js";

try {
  Object.assign(facts, await requestJson("page"));
  await import("./main.js");
} catch (error) {
  showProblem(`The page could not start. ${error.message}`, () => location.reload());
}
