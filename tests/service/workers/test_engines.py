import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest

from histovote.service import channel, workers
from histovote.service.channel import Link, RemoteEngine, run_batch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")


class StandInGpu:
    """Answers each tile with its first pixel, once `go` is set."""

    device = "cuda"

    def __init__(self):
        self.go, self.batches = threading.Event(), []

    def run(self, tiles, graphs, outputs):
        self.batches.append(len(tiles))
        assert self.go.wait(30)
        if outputs == ("broken",):
            raise ZeroDivisionError
        return [{name: tiles[:, 0, 0].copy() for name in outputs}]


@pytest.fixture
def connect(monkeypatch):
    """`connect()` gives the main process's end of a link, which the next batch takes."""
    monkeypatch.setattr(channel, "FREE_LINKS", SimpleQueue())

    def connect():
        link, ends = Link.create()
        channel.FREE_LINKS.put(Link(*ends))
        return link

    return connect


def test_batches_that_wait_for_a_gpu_are_joined_and_each_gets_its_own_rows(connect):
    gpu, runs = StandInGpu(), {}
    with ThreadPoolExecutor(9) as threads:
        for size in range(1, 10):
            link, tiles = connect(), np.full((size, 8, 8, 3), size, np.uint8)
            runs[size] = threads.submit(
                RemoteEngine(0, "cuda").run, tiles, None, ["broken" if size == 5 else "features"]
            )
            run_batch(link, lambda _: gpu)
        gpu.go.set()
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        runs.pop(5).result()
    assert all(run.result()[0]["features"].tolist() == [[size] * 3] * size for size, run in runs.items())
    assert sum(gpu.batches) == 45 and len(gpu.batches) <= 5


def test_a_batch_larger_than_the_shared_memory_goes_in_parts(monkeypatch, connect):
    monkeypatch.setattr(channel, "_LINK_BYTES", 1000)
    gpu, link = StandInGpu(), connect()
    gpu.go.set()
    tiles = np.random.default_rng(0).integers(0, 255, (9, 8, 8, 3), np.uint8)
    with ThreadPoolExecutor() as threads:
        run = threads.submit(RemoteEngine(0, "cuda").run, tiles)
        for _ in range(2):
            run_batch(link, lambda _: gpu)
    assert np.array_equal(run.result()[0]["features"], tiles[:, 0, 0])


@pytest.mark.parametrize(
    ("device", "cores", "tiles_a_second", "count"),
    [("cpu", 2, 450, 1), ("cpu", 16, 3600, 4), ("cuda", 16, 12_700, 13), ("cuda", 4, 12_700, 4), ("cpu", 1, 9000, 1)],
)
def test_the_default_number_of_workers_keeps_up_with_the_model(monkeypatch, device, cores, tiles_a_second, count):
    clock = [0.0]

    def run(tiles, outputs):
        clock[0] += len(tiles) / tiles_a_second

    monkeypatch.setattr(workers, "cpu_budget", lambda: cores)
    monkeypatch.setattr(workers, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    model = SimpleNamespace(device=device, card=SimpleNamespace(tile_size=8), engine=SimpleNamespace(run=run))
    assert workers.default_workers(model) == count
