"""A 2 GB slide in the service: its memory, the requests beside its scan, the views of a viewer, and retraining.

    python -m benchmarks.slide_jobs KATHER_FOLDER [--tissue PIXELS]

The slide is 100,000 px square at 40x, with a square of Kather 2016 tiles amid glass. Its JPEG tiles are padded to the
size that real tissue would give them. The run needs 4 GB in the temporary folder.
"""

import argparse
import io
import itertools
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from PIL import Image

from benchmarks.measure import processor, table
from benchmarks.serving.process import HISTOVOTE, Running, free_port, launch
from benchmarks.slides import fresh, sample, write_large
from histovote.slides.deep_zoom import TILE_SIDE

SIDE = 100_000
SCREEN = (1920, 1080)
CONNECTIONS = 6
"""As a browser has."""


@contextmanager
def peak_memory(service: Running) -> Iterator[list[float]]:
    """Samples, in MB, for as long as the block lasts."""
    samples, over = [service.megabytes()], threading.Event()

    def watch() -> None:
        while not over.wait(0.2):
            samples.append(service.megabytes())

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield samples
    finally:
        over.set()
        watcher.join()


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def spaced(work: Callable[[], object], count: int) -> list[float]:
    """Times with a pause before each, as from someone who clicks."""
    times = []
    for _ in range(count):
        time.sleep(0.03)
        times.append(seconds(work))
    return times


def views(tissue: int) -> Iterator[list[str]]:
    """The tiles of a full screen, on tissue, at each of the seven highest powers in turn."""
    rng, top = np.random.default_rng(0), (SIDE - 1).bit_length()
    for steps in itertools.cycle(range(7)):
        centre = (SIDE / 2 + rng.uniform(-0.3, 0.3, 2) * tissue) / 2**steps
        ends = np.clip([centre - np.divide(SCREEN, 2), centre + np.divide(SCREEN, 2)], 0, SIDE // 2**steps - 1)
        columns, rows = (range(first, last + 1) for first, last in (ends // TILE_SIDE).astype(int).T)
        yield [f"{top - steps}/{column}_{row}.jpeg" for row in rows for column in columns]


def measure(client: httpx.Client, slide: Path, tile: bytes, tissue: int) -> Iterator[list[str]]:
    def call(method: str, path: str, **request: Any) -> Any:
        return client.request(method, path, **request).raise_for_status().json()

    def until(path: str, condition: Callable[[Any], object]) -> Any:
        while not condition(answer := call("GET", path)):
            if (answer.get("training") or answer).get("error"):
                raise SystemExit(answer)
            time.sleep(0.1)
        return answer

    def predict() -> None:
        call("POST", "predict", content=tile)

    def fetch(name: str) -> None:
        client.get(f"{job}/slide_files/{name}").raise_for_status()

    def view() -> None:
        with ThreadPoolExecutor(CONNECTIONS) as browser:
            list(browser.map(fetch, next(screens)))

    def in_ms(times: list[float]) -> str:
        return f"median {statistics.median(times) * 1000:.1f} ms, 95% within {np.quantile(times, 0.95) * 1000:.1f} ms"

    screens = views(tissue)
    yield ["one tile, idle", in_ms(spaced(predict, 60)[10:])]
    began = time.perf_counter()
    with slide.open("rb") as file:
        job = "slides/" + call("POST", "slides", files={"file": file})["id"]
    yield [f"upload of {slide.stat().st_size / 1e9:.1f} GB", f"{time.perf_counter() - began:.1f} s"]
    began = time.perf_counter()
    yield ["one tile, while tissue is found", in_ms(spaced(predict, 20))]
    total = until(job, lambda status: status["progress"]["done"])["progress"]["total"]
    yield ["first answers", f"after {time.perf_counter() - began:.1f} s"]
    yield ["one tile, beside the scan", in_ms(spaced(predict, 50))]
    yield ["a full-screen view, beside the scan", in_ms(spaced(view, 28))]
    if call("GET", job)["progress"]["done"] == total:
        raise SystemExit("The scan ended before the requests beside it. Give a larger --tissue.")
    until(job, lambda status: status["state"] == "done")
    yield [f"scan of {total:,} tiles, with those requests", f"{time.perf_counter() - began:.1f} s"]
    yield ["a full-screen view, idle", in_ms(spaced(view, 28))]

    answers = call("GET", f"{job}/answers")
    tiles = [np.flatnonzero(np.equal(answers["label"], label))[:20].tolist() for label in range(3)]
    names = [*answers["classes"][:2], "new"]
    call("PATCH", f"{job}/labels", json={row: name for rows, name in zip(tiles, names, strict=True) for row in rows})
    time.sleep(3)  # Painting takes longer.
    began = time.perf_counter()
    call("POST", "training")
    until("training", lambda latest: latest["training"]["state"] == "done")
    yield ["from Train to the new map, with 60 labels", f"{time.perf_counter() - began:.1f} s"]
    until(job, lambda status: status["state"] == "done")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kather", type=Path)
    parser.add_argument("--tissue", type=int, default=20_480, help="the side of the square of tissue, in pixels")
    options, port = parser.parse_args(), free_port()
    Image.fromarray(sample(options.kather, "01*", 1)[0]).save(tile := io.BytesIO(), "PNG")
    with tempfile.TemporaryDirectory() as folder:
        slide = fresh(write_large, Path(folder, "slide"), options.kather, "svs-40x", SIDE, options.tissue, 13_000)
        command = [HISTOVOTE, "serve", "--port", str(port), "--device", "cpu", "--workspace", f"{folder}/workspace"]
        with (
            launch(command, {}, port, b"GET /health/ready HTTP/1.1\r\nHost: localhost\r\n\r\n") as service,
            httpx.Client(base_url=f"http://127.0.0.1:{port}/api/v1", timeout=600, trust_env=False) as client,
            peak_memory(service) as memory,
        ):
            steps = measure(client, slide, tile.getvalue(), options.tissue)
            rows = [[*row, f"{max(memory):.0f}"] for row in steps]
    print(f"{processor()}\n\n{table(['Step', 'Time', 'Most memory so far, MB'], rows)}")
    print(f"\nThe service took {memory[0]:.0f} MB when idle, and {max(memory):.0f} MB at most.")


if __name__ == "__main__":
    main()
