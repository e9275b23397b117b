// Swagger UI, with three of its components replaced through its plugin interface.

import { save } from "../common/dom.js";

const MOST_CHARACTERS = 50_000;

/**
 * One picker for a file or a list of them. It names the files that Swagger UI holds and will send. A browser's own
 * picker names those that it was last given, which Reset, Cancel and collapsing an operation don't follow.
 */
const filePicker =
  (Original, { React: { createElement: make, useEffect }, Im }) =>
  (props) => {
    const items = props.schema.get("items");
    if ((items ?? props.schema).get("format") !== "binary") return make(Original, props);
    const values = [props.value?.toArray?.() ?? props.value].flat().filter(Boolean);
    const held = values.filter((each) => each instanceof File);
    const give = (files) => props.onChange(items ? Im.List(files) : files[0]);
    // Reset puts the schema's example in their place, which would be sent as a file.
    useEffect(() => void (held.length < values.length && give(held)));
    const onChange = ({ target }) => {
      give([...target.files]);
      target.value = "";
    };
    const multiple = Boolean(items) && props.schema.get("maxItems") !== 1;
    const style = { color: "transparent", width: "9em" };
    return make(
      "div",
      {},
      make("input", { type: "file", multiple, disabled: props.disabled, "aria-label": "Files", style, onChange }),
      make("p", { role: "status" }, held.map(({ name }) => name).join(", ") || "No file is chosen."),
      held.length > 0 && !props.disabled && make("button", { className: "btn", onClick: () => give([]) }, "Remove"),
    );
  };

/** The name that the service gives an answer, or else the end of its address. */
function nameOf({ url, headers, contentType }) {
  const disposition = String(headers["content-disposition"] ?? "");
  const [, encoded, quoted] = disposition.match(/filename(?:\*=utf-8''([^;]+)|="([^"]+)")/i) ?? [];
  const name = quoted ?? decodeURIComponent(encoded ?? new URL(url, location.href).pathname.split("/").at(-1));
  return name.includes(".") ? name : `${name}.${contentType?.match(/json|html|csv|xml/)?.[0] ?? "txt"}`;
}

/** The start of a long answer, and all of it as a download. Laying out an evidence map's numbers takes minutes. */
const shortBody =
  (Original, { React: { createElement: make } }) =>
  (props) => {
    const { content, contentType } = props;
    if (typeof content !== "string" || content.length <= MOST_CHARACTERS) return make(Original, props);
    const onClick = () => save(nameOf(props), content, contentType);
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
  plugins: [
    () => ({
      wrapComponents: { JsonSchema_array: filePicker, JsonSchema_string: filePicker, responseBody: shortBody },
    }),
  ],
});
