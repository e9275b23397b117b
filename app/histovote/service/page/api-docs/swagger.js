// Swagger UI, with two of its components replaced through its plugin interface.

import { save } from "../common/dom.js";

const MOST_CHARACTERS = 50_000;

/** One picker for a list of files. Swagger UI's own rows name the wrong file once one of them is removed. */
const filePicker =
  (Original, { React, Im }) =>
  (props) => {
    const items = props.schema.get("items");
    if (items?.get("format") !== "binary") return React.createElement(Original, props);
    return React.createElement("input", {
      type: "file",
      multiple: props.schema.get("maxItems") !== 1,
      disabled: props.disabled,
      "aria-label": "Files",
      onChange: ({ target }) => props.onChange(Im.List([...target.files])),
    });
  };

/** The start of a long answer, and all of it as a download. Laying out an evidence map's numbers takes minutes. */
const shortBody =
  (Original, { React: { createElement: make } }) =>
  (props) => {
    const { content, contentType } = props;
    if (typeof content !== "string" || content.length <= MOST_CHARACTERS) return make(Original, props);
    const onClick = () => save(contentType?.includes("json") ? "answer.json" : "answer.txt", content, contentType);
    return make(
      "div",
      {},
      make("h5", {}, `Response body: the first ${MOST_CHARACTERS.toLocaleString("en")} characters`),
      make("button", { className: "btn", onClick }, "Download all of it"),
      make(
        "div",
        { className: "highlight-code" },
        make("pre", { className: "microlight" }, content.slice(0, MOST_CHARACTERS)),
      ),
    );
  };

SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#swagger-ui",
  deepLinking: true,
  tryItOutEnabled: true,
  defaultModelsExpandDepth: 0,
  // Otherwise it may send this service's address to an online validator.
  validatorUrl: null,
  plugins: [() => ({ wrapComponents: { JsonSchema_array: filePicker, responseBody: shortBody } })],
});
