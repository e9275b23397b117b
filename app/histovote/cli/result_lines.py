"""Results as text: a table for people, CSV for spreadsheets and JSON lines for programs."""

from collections.abc import Callable, Iterable, Sequence

from histovote.cli.printing import printable
from histovote.model.results import Grid, Result, columns, rows
from histovote.spreadsheet import csv_text

Style = tuple[str | None, Callable[[Result], str]]
"""A header, and the function that gives one result's lines."""


def jsonl_lines(classes: Sequence[str], grid: bool) -> Style:
    return None, Result.model_dump_json


def table_lines(classes: Sequence[str], grid: bool) -> Style:
    """The file comes last, so the columns line up whatever its length."""
    width = max(len(printable(name)) for name in [*classes, "label"])

    def line(verdict: str, label: str, probability: str, rest: str) -> str:
        return f"{verdict:<9}  {printable(label):<{width}}  {probability:>5}  {printable(rest)}"

    def lines(result: Result) -> str:
        probability = f"{result.probabilities[result.label]:.3f}" if result.label and result.probabilities else "-"
        note = _note(result)
        text = line(
            result.verdict or "error", result.label or "-", probability, f"{result.source}{note and '  '}{note}"
        )
        return "\n".join([text, *(_class_map(result.grid, width) if result.grid else [])])

    return line("verdict", "label", "p", "file"), lines


def _note(result: Result) -> str:
    if result.error:
        return f"({result.error.code}: {result.error.message})"
    notes = []
    if result.verdict == "uncertain" and (others := (result.plausible or [])[1:]):
        notes.append(f"or {', '.join(others)}")
    if result.composition:
        shares = sorted(result.composition.items(), key=lambda item: -item[1])
        notes.append(f"area: {', '.join(f'{name} {_percent(share)}' for name, share in shares if share)}")
    if result.reason:
        notes.append(result.reason)
    elif result.rejected_share:
        notes.append(f"{_percent(result.rejected_share)} rejected")
    return f"({'; '.join(notes)})" if notes else ""


def _percent(share: float) -> str:
    return f"{share:.0%}" if share > 0.005 else "<1%"


def _class_map(grid: Grid, width: int) -> list[str]:
    names = [f"{printable(window.label or '-'):<{width}}" for window in grid.windows]
    return ["    " + " ".join(names[start : start + grid.cols]).rstrip() for start in range(0, len(names), grid.cols)]


def csv_lines(classes: Sequence[str], grid: bool) -> Style:
    header = columns(classes, grid)

    def lines(table: Iterable[Sequence[object]]) -> str:
        return "\n".join(csv_text([row]).removesuffix("\r\n") for row in table)

    return lines([header]), lambda result: lines(rows(result, header))
