"""Whether the service can be left running: overload, hot swaps and memory, each against a fresh server process.

    python -m benchmarks.soak TILES [--model REF] [--registry DIR] [--workers N]

TILES is a folder of images. Every answer is compared with what `Model.predict` gives for the version that it names.
"""

import http.client
import json
import multiprocessing
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import click
import httpx
import numpy as np
import psutil

from histovote.cli.options import model_option, registry_option
from histovote.imaging.decode import read_image
from histovote.imaging.files import find_images
from histovote.registry import Registry
from tests.serving import Server, encode, form, run_server, wait_for

NAME = "soak"
DISTINCT_TILES = 200


class TwoVersions:
    """A scratch registry with two versions whose answers differ, and what each should say of each file."""

    def __init__(self, folder: Path, source: Registry, ref: str, files: list[bytes]) -> None:
        self.registry = Registry(folder)
        self.files = files
        self.expected = {}
        original = source.resolve(ref)
        for fusion in ("product", "mean"):
            card = original.card().model_copy(update={"name": NAME, "fusion": fusion})
            with self.registry.publish(original.folder, card).open("cpu") as model:
                rows = [list(result.probabilities.values()) for result in model.predict(files)]
                self.expected[model.card.version, model.digest] = np.array(rows)

    def serve(self, *options: object):
        return run_server(self.registry.root, "--device", "cpu", *options, model=NAME)


class Client:
    """Sends one request again and again on one connection, and checks each answer."""

    def __init__(self, versions: TwoVersions, server: Server, number: int, tiles: int) -> None:
        self.versions = versions
        self.rows = [(number * tiles + offset) % len(versions.files) for offset in range(tiles)]
        request = httpx.Request("POST", server.url, files=form(versions.files[row] for row in self.rows))
        self.body, self.headers = request.read(), {"Content-Type": request.headers["content-type"]}
        self.connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
        self.outcomes: Counter[str] = Counter()
        self.version = 0

    def ask(self) -> str:
        try:
            self.connection.request("POST", "/api/v1/predict", self.body, self.headers)
            response = self.connection.getresponse()
            body = json.load(response)
        except (OSError, http.client.HTTPException):
            self.connection.close()
            return "lost"
        if response.status != 200:
            return "503" if response.status == 503 and response.getheader("Retry-After") else "lost"
        self.version = body["model"]["version"]
        expected = self.versions.expected[self.version, body["model"]["digest"]][self.rows]
        found = np.array([list(result["probabilities"].values()) for result in body["results"]])
        return "right" if found.shape == expected.shape and np.allclose(found, expected, atol=1e-4) else "wrong"

    def run(self, more: Callable[[], bool]) -> None:
        with closing(self.connection):
            while more():
                self.outcomes[outcome := self.ask()] += 1
                if outcome != "right":
                    time.sleep(0.1)  # Far sooner than Retry-After asks.


@contextmanager
def under_load(clients: list[Client]) -> Iterator[None]:
    stop = threading.Event()
    with ThreadPoolExecutor(len(clients)) as threads:
        runs = [threads.submit(client.run, lambda: not stop.is_set()) for client in clients]
        try:
            yield
        finally:
            stop.set()
    for run in runs:
        run.result()


def tally(clients: list[Client]) -> dict[str, int]:
    return {kind: sum(client.outcomes[kind] for client in clients) for kind in ("right", "503", "wrong", "lost")}


def memory_mb(pid: int) -> int:
    """Of the service with its workers."""
    main = psutil.Process(pid)
    return sum(process.memory_info().rss for process in [main, *main.children()]) // 2**20


def watch(pid: int, port: int, seconds: float) -> tuple[float, list[int]]:
    """The slowest answer of the liveness probe, on a new connection each time, and samples of memory."""
    slowest, memory, end = 0.0, [], time.monotonic() + seconds
    while (started := time.monotonic()) < end:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            connection.request("GET", "/health/live")
            if (status := connection.getresponse().status) != 200:
                raise RuntimeError(f"Liveness answered {status}.")
        slowest = max(slowest, time.monotonic() - started)
        memory.append(memory_mb(pid))
        time.sleep(0.05)
    return slowest, memory


def overload(versions: TwoVersions, count: int, seconds: float, *options: object) -> dict:
    """Clients of 1, 25 and 200 tiles a request ask for more than the queue holds, while a probe watches."""
    # The watcher has a process of its own. In this one, it would be timing its own wait for the clients' threads.
    with versions.serve(*options) as server, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as watcher:
        clients = [Client(versions, server, number, (1, 25, 200)[number % 3]) for number in range(count)]
        idle = watcher.submit(memory_mb, server.process.pid).result()
        watching = watcher.submit(watch, server.process.pid, server.port, seconds)
        with under_load(clients):
            slowest, memory = watching.result()
        half = len(memory) // 2
        return tally(clients) | {
            "one-tile 503s": tally(clients[::3])["503"],
            "slowest liveness, ms": round(slowest * 1000),
            "idle MB": idle,
            "peak MB, first half": max(memory[: half + 1]),
            "peak MB, second half": max(memory[half:]),
        }


def swaps(versions: TwoVersions, moves: int, *options: object) -> dict:
    """Move the alias back and forth under 8 clients, each time waiting for the new version's answers."""
    with versions.serve(*options) as server:
        clients = [Client(versions, server, number, (1, 8)[number % 2]) for number in range(8)]
        delays = []
        with under_load(clients):
            for move in range(moves):
                number = 2 - move % 2
                versions.registry.set_alias(NAME, "default", number, check=False)
                started = time.monotonic()
                wait_for(lambda number=number: all(client.version == number for client in clients), 60)
                delays.append(time.monotonic() - started)
        return tally(clients) | {
            "moves": len(delays),
            "slowest swap, s": round(max(delays), 1),
            "MB": memory_mb(server.process.pid),
        }


def growth(versions: TwoVersions, tiles: int, *options: object) -> dict:
    """Memory after a tenth of the tiles and after all, from 4 clients of 25 tiles a request and 4 of one."""
    with versions.serve(*options) as server, ThreadPoolExecutor(8) as threads:
        clients = [Client(versions, server, number, (1, 25)[number % 2]) for number in range(8)]

        def answered() -> int:
            return sum(client.outcomes.total() * len(client.rows) for client in clients)

        memory = []
        for goal in (tiles // 10, tiles):
            list(threads.map(lambda client, goal=goal: client.run(lambda: answered() < goal), clients))
            memory.append(memory_mb(server.process.pid))
        return tally(clients) | {"tiles": answered(), "MB after a tenth": memory[0], "MB after all": memory[1]}


@click.command(help=__doc__)
@click.argument("folder", metavar="TILES", type=click.Path(exists=True, file_okay=False, path_type=Path))
@model_option
@registry_option
@click.option("--only", type=click.Choice(["overload", "swaps", "growth"]), multiple=True)
@click.option("--workers", type=int, default=1)
def main(folder: Path, ref: str, registry: Path | None, only: tuple[str, ...], workers: int) -> None:
    paths = find_images(folder)
    files = [encode(read_image(path).pixels, "TIFF") for path in paths[:: max(1, len(paths) // DISTINCT_TILES)]]
    checks = {
        "overload": (
            lambda versions: overload(versions, 100, 60, "--workers", workers),
            lambda found: (
                found["slowest liveness, ms"] < 1000
                and found["peak MB, second half"] <= 1.1 * found["peak MB, first half"]
            ),
        ),
        "swaps": (lambda versions: swaps(versions, 20, "--workers", workers), lambda found: not found["503"]),
        "growth": (
            lambda versions: growth(versions, 50_000, "--workers", workers),
            lambda found: found["MB after all"] <= 1.1 * found["MB after a tenth"],
        ),
    }
    passed = []
    with tempfile.TemporaryDirectory() as scratch:
        versions = TwoVersions(Path(scratch), Registry(registry), ref, files)
        for name in only or checks:
            measure, holds = checks[name]
            found = measure(versions)
            passed.append(holds(found) and found["right"] > 0 and not found["wrong"] and not found["lost"])
            click.echo(f"{name}: {'pass' if passed[-1] else 'FAIL'} {json.dumps(found)}")
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
