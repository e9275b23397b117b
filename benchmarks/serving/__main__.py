"""Times the service beside other servers, on the CPU. It needs Linux."""

import argparse
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.measure import DOCS
from benchmarks.serving import free_model
from benchmarks.serving.free_model import CALIBRATED, FREE
from benchmarks.serving.local import LOCAL
from benchmarks.serving.over_http import CASE_NAMES, time_server
from benchmarks.serving.report import Results, tables
from benchmarks.serving.servers import SERVERS
from benchmarks.serving.workload import Workload, load_images
from histovote.names import DEFAULT_MODEL
from histovote.registry import Registry

MODELS = [DEFAULT_MODEL, FREE, CALIBRATED]
PARTS = [*SERVERS, *LOCAL]
_DEFAULT_PARTS = {FREE: ["ours", "fastapi", "litserve", "triton"], CALIBRATED: ["ours"]}


def parse_options() -> argparse.Namespace:
    data = os.environ.get("HISTOVOTE_TEST_DATA")
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument(
        "--tiles",
        type=Path,
        default=data and Path(data, "kather2016"),
        help="labelled tiles (default: kather2016 in HISTOVOTE_TEST_DATA, else synthetic ones)",
    )
    parser.add_argument("--registry", type=Path)
    parser.add_argument("--model", nargs="+", help=f"default: {' '.join(MODELS)}; the last two are made if missing")
    parser.add_argument("--only", nargs="+", choices=PARTS, metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--cases", nargs="+", choices=CASE_NAMES, help="clients x tiles a request, and the format")
    parser.add_argument("--checkout", type=Path, help="also time the service of this other checkout")
    parser.add_argument("--seconds", type=float, default=5, help="how long each case runs")
    parser.add_argument("--peers", type=Path, default=DOCS.with_name(".venv-peers"), help="the peers' environments")
    return parser.parse_args()


def time_model(work: Workload, options: argparse.Namespace) -> Results:
    parts = options.only or _DEFAULT_PARTS.get(work.ref, PARTS)
    servers = {part: SERVERS[part] for part in parts if part in SERVERS}
    if options.checkout:
        title = f"histovote in {options.checkout.name}"
        servers["checkout"] = replace(SERVERS["ours"], title=title, checkout=options.checkout)
    cases = options.cases or [case for case in CASE_NAMES if case != "region" or not work.is_free]
    results: Results = {}
    for part in [*servers, *(part for part in parts if part in LOCAL)]:
        started = time.perf_counter()
        if part in LOCAL:
            results[part] = LOCAL[part](work, options.seconds)
        else:
            results[servers[part].title] = time_server(servers[part], work, options.peers, cases, options.seconds)
        print(f"Timed {work.ref} with {part} in {time.perf_counter() - started:.0f} s", flush=True)
    return results


def main() -> None:
    options = parse_options()
    refs = options.model or [ref for ref in MODELS if options.tiles or ref != CALIBRATED]
    registry = Registry(options.registry)
    images = load_images(registry.resolve(DEFAULT_MODEL if refs[0] in MODELS else refs[0]), options.tiles)
    sections = []
    with tempfile.TemporaryDirectory() as scratch:
        missing = {FREE, CALIBRATED}.intersection(refs).difference(registry.names())
        if missing:
            free_model.publish(Path(scratch), options.tiles if CALIBRATED in missing else None, options.checkout)
        for ref in refs:
            work = Workload(Path(scratch) if ref in missing else registry.root.resolve(), ref, images)
            results = time_model(work, options)
            sections.append((work, results))
    print(f"\n{tables(sections, options.seconds)}")


main()
