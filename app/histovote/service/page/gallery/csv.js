// Results as CSV, in the columns of `histovote predict --format csv`.

/** Text that a spreadsheet would take for a formula goes behind an apostrophe. */
function cell(value) {
  if (typeof value !== "string") return String(value ?? "");
  const text = /^[\t\r\n]|^[\s\x1c-\x1f\x85]*[=+\-@]/.test(value) ? `'${value}` : value;
  return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

/** A row for every item: one that has no result yet has the status `waiting`. */
export function toCsv(items, classes) {
  // A rejected image's figures mean nothing, and would count in a column's average.
  const judged = (result) => (result.verdict === "rejected" ? {} : result);
  const columns = [
    ["status", (result) => result.status ?? "waiting"],
    ["verdict", (result) => result.verdict],
    ["label", (result) => result.label],
    ["plausible", (result) => judged(result).plausible?.join(";")],
    ...classes.map((name) => [`prob_${name}`, (result) => judged(result).probabilities?.[name]]),
    ...classes.map((name) => [`share_${name}`, (result) => result.composition?.[name]]),
    ["rejected_share", (result) => result.rejected_share],
    ["mpp", (result) => result.scale?.mpp],
    ["mpp_source", (result) => result.scale?.source],
    ["windows", (result) => result.scale?.windows],
    ["reason", (result) => result.reason],
    ["error_code", (result) => result.error?.code],
    ["error_message", (result) => result.error?.message],
  ];
  const header = ["source", ...columns.map(([name]) => name)];
  const rows = items.map(({ name, result }) => [name, ...columns.map(([, read]) => read(result ?? {}))]);
  // Without the byte order mark, Excel reads names in a local code page.
  return `\ufeff${[header, ...rows].map((row) => `${row.map(cell).join(",")}\r\n`).join("")}`;
}
