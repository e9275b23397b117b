"""Times the service beside its peers, its bare engine and the yardstick, on the CPU. It needs Linux.

A whole run on labelled tiles rewrites the tables and the plot of docs/benchmarks.md. Any other run only prints.
"""

import argparse
import os
import time
from pathlib import Path

import onnxruntime

from benchmarks.measure import DOCS, processor, write_section
from benchmarks.serving.local import LOCAL
from benchmarks.serving.over_http import CASE_NAMES, time_server
from benchmarks.serving.report import Results, plot, tables
from benchmarks.serving.servers import SERVERS
from benchmarks.serving.workload import prepare
from histovote.model.members import served_precisions
from histovote.names import DEFAULT_MODEL


def main() -> None:
    parts = [*LOCAL, *SERVERS]
    data = os.environ.get("HISTOVOTE_TEST_DATA")
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument(
        "--tiles",
        type=Path,
        default=data and Path(data, "kather2016"),
        help="labelled tiles (default: kather2016 in HISTOVOTE_TEST_DATA, else synthetic ones)",
    )
    parser.add_argument("--registry", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, metavar="PART", help=", ".join(parts))
    parser.add_argument("--cases", nargs="+", choices=CASE_NAMES, default=CASE_NAMES, help="clients x tiles a request")
    parser.add_argument("--seconds", type=float, default=3, help="how long each case runs")
    parser.add_argument("--peers", type=Path, default=DOCS.with_name(".venv-peers"), help="the peers' environments")
    options = parser.parse_args()

    started = time.perf_counter()
    work = prepare(options.registry, options.model, options.tiles)
    results: Results = {}
    for part in options.only:
        if part in LOCAL:
            results[part] = LOCAL[part](work, options.seconds)
        else:
            results[part] = time_server(SERVERS[part], work, options.peers, options.cases, options.seconds)
        figures = ", ".join(f"{name} {value:.4g}" for name, value in results[part].items())
        print(f"[{time.perf_counter() - started:3.0f} s] {part}: {figures}", flush=True)

    precisions = served_precisions(work.card, "cpu")
    members = ", ".join(f"{member.name} in {each}" for member, each in zip(work.card.members, precisions, strict=True))
    text = (
        f"`{work.version}` ({members}) on {work.description}. {processor()}, which the client shares; "
        f"ONNX Runtime {onnxruntime.__version__}; {options.seconds:g} s a case.\n\n{tables(results)}"
    )
    print(f"\n{text}")
    if options.only == parts and options.cases == CASE_NAMES and options.model == DEFAULT_MODEL and options.tiles:
        write_section("serving", text)
        (DOCS / "benchmarks.svg").write_text(plot(results))


main()
