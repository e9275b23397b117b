"""Turns the figures into tables."""

from collections.abc import Iterator, Sequence

import onnxruntime

from benchmarks.measure import processor, table
from benchmarks.serving.free_model import CALIBRATED, FREE
from benchmarks.serving.local import CLI_FILES, LOCAL
from benchmarks.serving.over_http import CASES, Figures
from benchmarks.serving.workload import Workload

Results = dict[str, Figures]
"""Figures by a server's title, or by a name in `LOCAL`."""
Sections = Sequence[tuple[Workload, Results]]

_TITLES = {FREE: "Networks that take no time", CALIBRATED: "The same, with calibration and rejection"}
_RATES = {name: (f"{case.clients} x {case.tiles}, {case.kind}", ",.0f") for name, case in CASES.items()}
_CPU = {f"{name} cpu": column for name, column in _RATES.items()}
_MULTIPLES = {name: (_RATES[name][0], ".1f") for name in ("16x1", "4x25")}
_OTHERS = {
    "latency": ("One tile, median ms", ".1f"),
    "region": ("5,000 px region, s", ".1f"),
    "ready": ("Start-up, s", ".1f"),
    "memory": ("Memory, MB", ",.0f"),
    "accuracy": ("Accuracy, %", ".1f"),
}
_LOCAL_ROWS = [
    ("The yardstick: a float32 ResNet-18 at 224 px", "yardstick", "tiles", "{:,.0f} tiles/s"),
    ("The networks alone", "engine", "tiles", "{:,.0f} tiles/s"),
    ("The networks alone, one tile", "engine", "latency", "{:.1f} ms"),
    ("`model.predict`, arrays", "python", "arrays", "{:,.0f} tiles/s"),
    ("`model.predict`, TIFF", "python", "files", "{:,.0f} tiles/s"),
    ("`model.predict`, TIFF, cascade", "python", "cascade", "{:,.0f} tiles/s"),
    ("`histovote predict`, one file", "cli", "one", "{:.2f} s"),
    (f"`histovote predict`, {CLI_FILES:,} files", "cli", "many", "{:.1f} s"),
    ("`histovote --help`", "cli", "help", "{:.2f} s"),
]


def tables(sections: Sections, seconds: float) -> str:
    setting = (
        f"Measured on {processor()}, which the client shares, with ONNX Runtime {onnxruntime.__version__}, "
        f"{sections[0][0].images.description} and {seconds:g} s for each case."
    )
    return "\n\n".join([setting, *(block for section in sections for block in _blocks(*section))])


def _title(work: Workload) -> str:
    return _TITLES.get(work.ref, str(work.version))


def _blocks(work: Workload, results: Results) -> Iterator[str]:
    yield f"### {_title(work)}"
    if not work.is_free:
        members = zip(work.card.members, work.precisions(), strict=True)
        yield f"Its members are {', '.join(f'{member.name} in {precision}' for member, precision in members)}."
    if servers := {title: figures for title, figures in results.items() if title not in LOCAL}:
        yield "Tiles a second, by clients x tiles in a request:"
        yield _server_table(servers, _RATES)
        if "yardstick" in results:
            yield "As multiples of the yardstick's speed:"
            yield _server_table(_divided(servers, results["yardstick"]["tiles"]), _MULTIPLES)
        yield "The server's CPU time for each tile, in microseconds:" if work.is_free else "Other figures:"
        yield _server_table(servers, _CPU if work.is_free else _OTHERS)
    if rows := [
        [title, style.format(results[part][key])] for title, part, key, style in _LOCAL_ROWS if part in results
    ]:
        yield table(["Without a server", "Measured"], rows)


def _divided(servers: Results, rate: float) -> Results:
    return {title: {key: value / rate for key, value in figures.items()} for title, figures in servers.items()}


def _server_table(servers: Results, columns: dict[str, tuple[str, str]]) -> str:
    columns = {key: column for key, column in columns.items() if any(key in figures for figures in servers.values())}
    rows = [
        [title, *(format(figures[key], style) if key in figures else "" for key, (_, style) in columns.items())]
        for title, figures in servers.items()
    ]
    return table(["Server", *(title for title, _ in columns.values())], rows)
