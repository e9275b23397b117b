"""Turns the figures into the tables and the plot of docs/benchmarks.md."""

from collections.abc import Callable, Iterator

from benchmarks.measure import table
from benchmarks.serving.local import CLI_FILES
from benchmarks.serving.over_http import CASES, Figures
from benchmarks.serving.servers import SERVERS

Results = dict[str, Figures]

_FLOAT_PEERS = [name for name, server in SERVERS.items() if server.peer and not server.tuned]
_TUNED_PEERS = [name for name, server in SERVERS.items() if server.peer and server.tuned]

_OTHER_COLUMNS = {
    "latency": ("One tile, median ms", ".1f"),
    "region": ("5,000 px region, s", ".1f"),
    "ready": ("Start-up, s", ".1f"),
    "memory": ("Peak MB", ",.0f"),
    "accuracy": ("Accuracy, %", ".2f"),
}
_LOCAL_ROWS = [
    ("The yardstick", "engine", "yardstick", "{:,.0f} tiles/s"),
    ("Our bare engine", "engine", "served", "{:,.0f} tiles/s"),
    ("Our bare engine, float32", "engine", "float32", "{:,.0f} tiles/s"),
    ("Our bare engine, one tile", "engine", "latency", "{:.1f} ms"),
    ("`model.predict`, arrays", "python", "arrays", "{:,.0f} tiles/s"),
    ("`model.predict`, TIFF", "python", "files", "{:,.0f} tiles/s"),
    ("`model.predict`, TIFF, cascade", "python", "cascade", "{:,.0f} tiles/s"),
    ("`histovote predict`, one file", "cli", "one", "{:.2f} s"),
    (f"`histovote predict`, {CLI_FILES:,} files", "cli", "many", "{:.1f} s"),
    ("`histovote --help`", "cli", "help", "{:.2f} s"),
]


def tables(results: Results) -> str:
    rates = {
        name: (f"{case.clients} x {case.tiles}{'' if case.kind == 'TIFF' else f', {case.kind}'}", ",.0f")
        for name, case in CASES.items()
    }
    local = [[title, style.format(results[part][key])] for title, part, key, style in _LOCAL_ROWS if part in results]
    return "\n\n".join(
        [
            "### Over HTTP",
            "Tiles/s, by clients x tiles in a request. Files are TIFF unless another format is named.",
            _server_table(results, rates),
            _server_table(results, _OTHER_COLUMNS),
            "### Without a server",
            table(["", "Measured"], local),
            "### Targets",
            table(["", "Target", "Measured", ""], _targets(results)),
        ]
    )


def _server_table(results: Results, columns: dict[str, tuple[str, str]]) -> str:
    rows = [
        [
            server.title,
            *(format(results[name][key], style) if key in results[name] else "" for key, (_, style) in columns.items()),
        ]
        for name, server in SERVERS.items()
        if name in results
    ]
    return table(["Server", *(title for title, _ in columns.values())], rows)


def _targets(results: Results) -> Iterator[list[str]]:
    """Where a target covers several cases, the worst one counts."""

    def batched(server: str) -> float:
        return min(results[server]["1x25"], results[server]["4x25"])

    def lead_over(peers: list[str]) -> float:
        return min(results["ours"][case] / results[peer][case] for peer in peers for case in CASES)

    def latency_share() -> float:
        return results["ours"]["latency"] / min(results[peer]["latency"] for peer in _FLOAT_PEERS)

    def cascade_loss() -> float:
        return results["ours"]["accuracy"] - results["cascade"]["accuracy"]

    floors: list[tuple[str, float, str, Callable[[], float]]] = [
        (
            "25 tiles a request, over the yardstick",
            2,
            "{:.1f}x",
            lambda: batched("ours") / results["engine"]["yardstick"],
        ),
        ("The same with the cascade", 5, "{:.1f}x", lambda: batched("cascade") / results["engine"]["yardstick"]),
        ("Over the best float peer, in our worst case", 2, "{:.2f}x", lambda: lead_over(_FLOAT_PEERS)),
        ("Over the best peer with our graphs, in our worst case", 1, "{:.2f}x", lambda: lead_over(_TUNED_PEERS)),
        (
            "25 tiles a request, as a share of the bare engine",
            0.85,
            "{:.0%}",
            lambda: batched("ours") / results["engine"]["served"],
        ),
    ]
    ceilings: list[tuple[str, float, str, Callable[[], float]]] = [
        ("Accuracy that the cascade loses", 0.3, "{:.2f} points", cascade_loss),
        ("One tile's latency, as a share of the best float peer's", 0.5, "{:.0%}", latency_share),
        ("Start-up", 3, "{:.1f} s", lambda: results["ours"]["ready"]),
        ("Memory", 500, "{:.0f} MB", lambda: results["ours"]["memory"]),
        ("`histovote --help`", 0.3, "{:.2f} s", lambda: results["cli"]["help"]),
    ]
    for sign, words, targets in ((1, "at least", floors), (-1, "at most", ceilings)):
        for title, limit, style, measure in targets:
            try:
                value = measure()
            except KeyError:  # A part that this run left out.
                continue
            verdict = "met" if sign * value >= sign * limit else "**missed**"
            yield [title, f"{words} {style.format(limit)}", style.format(value), verdict]


def plot(results: Results) -> str:
    """An SVG bar chart of tiles/s."""
    bars = [(server.title, results[name]["4x25"], server.peer is None) for name, server in SERVERS.items()]
    bars += [
        ("Our bare engine", results["engine"]["served"], True),
        ("The yardstick", results["engine"]["yardstick"], False),
    ]
    bars.sort(key=lambda bar: -bar[1])
    height = 44 + 24 * len(bars)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{height}" style="font:13px sans-serif">',
        f'<rect width="640" height="{height}" fill="#fff"/>',
        '<text x="160" y="22" font-weight="bold">Tiles/s; servers with 4 clients and 25 tiles a request</text>',
    ]
    for index, (title, rate, ours) in enumerate(bars):
        top, width = 36 + 24 * index, round(420 * rate / bars[0][1])
        lines += [
            f'<text x="152" y="{top + 14}" text-anchor="end">{title}</text>',
            f'<rect x="160" y="{top}" width="{width}" height="18" fill="{"#7b3294" if ours else "#aaa"}"/>',
            f'<text x="{166 + width}" y="{top + 14}">{rate:,.0f}</text>',
        ]
    return "\n".join([*lines, "</svg>\n"])
