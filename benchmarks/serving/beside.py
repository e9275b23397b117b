"""Times this checkout's service beside another checkout's, in turns, so that both meet the same machine.

    python -m benchmarks.serving.beside OTHER_CHECKOUT

With networks that take no time, plain FastAPI and this checkout without workers take turns too.
"""

import argparse
import os
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.measure import DOCS, processor, table
from benchmarks.serving import free_model
from benchmarks.serving.client import load
from benchmarks.serving.over_http import CASES, requests_for
from benchmarks.serving.servers import SERVERS, Server, start
from benchmarks.serving.workload import Workload, load_images
from histovote.names import DEFAULT_MODEL
from histovote.registry import Registry


def compare(servers: list[Server], work: Workload, options: argparse.Namespace) -> str:
    """For each server: tiles a second, CPU time for a tile, and the first server's speed as a multiple of its own."""
    rows = []
    with ExitStack() as stack:
        running = [stack.enter_context(start(server, work, options.peers)) for server in servers]
        for name in options.cases:
            case, rates, costs = CASES[name], [[] for _ in servers], [[] for _ in servers]
            requests = [requests_for(server, work, case) for server in servers]
            for number in range(options.rounds + 1):  # The first only warms them.
                for place in range(len(servers))[:: -1 if number % 2 else 1]:
                    before = running[place].cpu_seconds()
                    done = load(running[place].port, requests[place], case.clients, options.seconds if number else 0.2)
                    if number:
                        rates[place].append(done.requests_a_second * case.tiles)
                        costs[place].append((running[place].cpu_seconds() - before) / done.requests / case.tiles)
            for server, own, cost in zip(servers, rates, costs, strict=True):
                ratios = [ours / theirs for ours, theirs in zip(rates[0], own, strict=True)]
                ratio = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})" if own is not rates[0] else ""
                rows.append([name, server.title, f"{median(own):,.0f}", f"{median(cost) * 1e6:,.0f}", ratio])
    return table([work.ref, "Server", "Tiles/s", "CPU µs a tile", "This checkout's speed over it"], rows)


def main() -> None:
    data = os.environ.get("HISTOVOTE_TEST_DATA")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--tiles", type=Path, default=data and Path(data, "kather2016"), help="labelled tiles")
    parser.add_argument("--model", nargs="+", choices=(models := [DEFAULT_MODEL, free_model.FREE]), default=models)
    parser.add_argument("--cases", nargs="+", choices=list(CASES)[:-2], default=["1x1", "16x1", "4x25"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="for each server in each round")
    parser.add_argument("--peers", type=Path, default=DOCS.with_name(".venv-peers"), help="the peers' environments")
    options = parser.parse_args()
    ours = [
        replace(SERVERS["ours"], title="This checkout", checkout=DOCS.parent),
        replace(SERVERS["ours"], title=options.checkout.resolve().name, checkout=options.checkout),
    ]
    print(f"On {processor()}: medians, and ranges, of {options.rounds} rounds of {options.seconds:g} s.")
    with tempfile.TemporaryDirectory() as scratch:
        images = load_images(Registry(Path(scratch)).resolve(DEFAULT_MODEL), options.tiles)
        for ref in options.model:
            if is_free := ref == free_model.FREE:
                free_model.publish(Path(scratch), None, options.checkout)
            alone = replace(ours[0], title="This checkout, one process", options=("--workers", "1"))
            servers = [*ours, alone, SERVERS["fastapi"]] if is_free else ours
            print(f"\n{compare(servers, Workload(Path(scratch), ref, images), options)}", flush=True)


if __name__ == "__main__":
    main()
