// The service's limits and colours. Importing this waits for them, and so for the API key.

import { requestJson } from "./api.js";
import { announce } from "./dom.js";

export const facts = await requestJson("page").catch((error) => {
  announce("problem", `${error.message} Then reload this page.`);
  throw error;
});
