import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest

from histovote.runtime.pipeline import Pipeline
from histovote.service import channel, workers
from histovote.service.channel import Link, RemoteEngine
from tests.serving import wait_for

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
    """`connect(engine)` adds a link for the next batch, whose other end runs it on this engine."""
    monkeypatch.setattr(channel, "FREE_LINKS", SimpleQueue())
    with ExitStack() as stack:

        def connect(engine):
            link, ends = Link.create()
            channel.FREE_LINKS.put(theirs := Link(*ends))
            stack.enter_context(theirs.connection)
            threading.Thread(target=link.serve, args=[lambda _: engine], daemon=True).start()

        yield connect


def test_batches_that_wait_for_a_gpu_are_joined_and_each_gets_its_own_rows(connect, monkeypatch):
    def counted(*arguments):
        submitted.append(submit(*arguments))
        return submitted[-1]

    gpu, runs, submitted, submit = StandInGpu(), {}, [], Pipeline.submit
    monkeypatch.setattr(Pipeline, "submit", counted)
    with ThreadPoolExecutor(9) as threads:
        for size in range(1, 10):
            connect(gpu)
            tiles, outputs = np.full((size, 8, 8, 3), size, np.uint8), ["broken" if size == 5 else "features"]
            runs[size] = threads.submit(RemoteEngine(0, "cuda").run, tiles, None, outputs)
            wait_for(lambda size=size: len(submitted) == size)
        gpu.go.set()
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        runs.pop(5).result()
    assert all(run.result()[0]["features"].tolist() == [[size] * 3] * size for size, run in runs.items())
    assert sum(gpu.batches) == 45 and len(gpu.batches) <= 5


def test_a_batch_larger_than_the_shared_memory_goes_in_parts(monkeypatch, connect):
    monkeypatch.setattr(channel, "_LINK_BYTES", 1000)
    connect(gpu := StandInGpu())
    gpu.go.set()
    tiles = np.random.default_rng(0).integers(0, 255, (9, 8, 8, 3), np.uint8)
    assert np.array_equal(RemoteEngine(0, "cuda").run(tiles)[0]["features"], tiles[:, 0, 0])
    assert gpu.batches == [5, 4]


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
