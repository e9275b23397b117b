"""Each test runs on the GPU where there is one, and always with the CPU's provider standing in for CUDA's."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histovote.errors import DeviceError
from histovote.model.members import served_precisions
from histovote.model.model import Model
from histovote.runtime import cuda
from histovote.runtime.cuda import CudaEngine, plan_batches, why_no_gpu
from histovote.runtime.graph_file import GraphFile
from tests.synthetic import make_tiles

TILES = make_tiles(40)[0]
OUTPUTS = ("probabilities", "features", "class_maps")

needs_gpu = pytest.mark.skipif(bool(why_no_gpu()), reason="needs a GPU")


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=needs_gpu)])
def load(request, model, monkeypatch):
    if request.param == "stand-in":
        monkeypatch.setattr(cuda, "PROVIDER", "CPUExecutionProvider")
        monkeypatch.setattr(cuda, "MEMORY", "cpu")
    served = zip(model.card.members, served_precisions(model.card, "cuda"), strict=True)
    graphs = [GraphFile.at(model.folder / member.graphs[precision].file) for member, precision in served]
    return lambda: CudaEngine(graphs, TILES.shape[1])


def assert_like_the_cpu(found, model, tiles, members=(0, 1, 2)):
    for ours, theirs in zip(found, model.engine.run(tiles, members, OUTPUTS), strict=True):
        for name in OUTPUTS:
            # The GPU multiplies in TF32, which keeps ten bits.
            np.testing.assert_allclose(ours[name], theirs[name], atol=0.05 * np.abs(theirs[name]).max(initial=0))


@given(st.integers(1, 1000))
def test_a_plan_covers_every_tile_with_little_padding(count):
    plan = list(plan_batches(count, (4, 32, 128)))
    assert [start for start, _ in plan] == [0, *np.cumsum([size for _, size in plan[:-1]])]
    assert 0 <= sum(plan[-1]) - count < min(plan[-1][1], 64)
    assert len(plan) <= count // 128 + 3


@pytest.mark.parametrize(("capture", "large"), [(True, False), (False, False), (True, True)])
def test_any_number_of_tiles_gets_the_cpus_answers(load, model, monkeypatch, capture, large):
    if large:
        monkeypatch.setattr(cuda, "LARGE_BYTES", 0)
    monkeypatch.setattr(cuda, "CAPTURE", capture)
    members = load()
    for count in (0, 1, 5, 33, 160, 2):
        tiles = TILES[::-1][:count] if count % 2 else TILES[:count]
        assert_like_the_cpu(members.run(tiles, range(3), OUTPUTS), model, tiles)
    assert_like_the_cpu(members.run(TILES[:3], [2], OUTPUTS), model, TILES[:3], [2])
    assert [network.capture for network in members.networks] == [capture and not large] * 3


def test_threads_may_run_one_model_while_another_loads(load, model):
    members = load()
    with ThreadPoolExecutor(6) as callers:
        other = callers.submit(lambda: load().warm())
        runs = list(callers.map(lambda start: members.run(TILES[start : 2 * start], range(3), OUTPUTS), range(30)))
        other.result()
    for start, found in enumerate(runs):
        assert_like_the_cpu(found, model, TILES[start : 2 * start])


def test_a_batch_size_that_does_not_fit_is_given_up(load, model, monkeypatch, caplog):
    real, threads = cuda._Network._session, set()

    def small_gpu(network, size):
        threads.add(threading.current_thread())
        if size > 32:
            raise MemoryError("out of memory")
        return real(network, size)

    monkeypatch.setattr(cuda._Network, "_session", small_gpu)
    assert_like_the_cpu(load().run(TILES, range(3), OUTPUTS), model, TILES)
    assert "can't run batches of 128 tiles" in caplog.text and "out of memory" in caplog.text
    assert len(threads) == 1


def test_a_failed_run_raises(load):
    with pytest.raises(DeviceError, match="CUDA failed"):
        load().run(TILES[:2, :8], range(3), OUTPUTS)


@needs_gpu
@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_model_on_the_gpu_gives_the_cpus_labels(model, device):
    with Model.open(model.folder, device) as on_gpu:
        assert on_gpu.device == "cuda"
        labels = [[result.members["large"].label for result in each.predict(TILES)] for each in (on_gpu, model)]
    assert labels[0] == labels[1]
