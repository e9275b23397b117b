import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from histovote.errors import DeviceError, ModelError, UsageError
from histovote.model import engine as engines
from histovote.model.card import Graph
from histovote.model.engine import Engine, run_graph, served_precisions
from histovote.runtime.devices import why_no_gpu
from tests.synthetic import make_tiles

TILES = make_tiles(14)[0]

without_gpu = pytest.mark.skipif(why_no_gpu() is None, reason="there is a GPU")


@pytest.mark.parametrize("count", [0, 1, 3, 55])
def test_each_member_answers_as_its_graph_does(model, count):
    outputs = model.engine.run(TILES[:count])
    for member, output in zip(model.card.members, outputs, strict=True):
        expected = run_graph(model.folder / member.graphs["float32"].file, TILES)
        assert list(output) == ["probabilities", "features"]
        for name, values in output.items():
            np.testing.assert_allclose(values, expected[name][:count], rtol=1e-4, atol=1e-7)


def test_members_and_outputs_can_be_chosen(model):
    last, first = model.engine.run(TILES[:2, ::-1], members=[2, 0], outputs=["features", "absent"])
    assert (list(last), last["features"].shape, first["features"].shape) == (["features"], (2, 32), (2, 16))
    assert model.engine.run(TILES, members=[]) == []
    assert model.engine.run(TILES, outputs=["absent"]) == [{}, {}, {}]


def test_threads_may_share_an_engine(model):
    expected = model.engine.run(TILES)[1]["features"]
    with ThreadPoolExecutor(8) as callers:
        found = list(callers.map(lambda start: model.engine.run(TILES[start:])[1]["features"], range(32)))
    for start, features in enumerate(found):
        np.testing.assert_allclose(features, expected[start:], rtol=1e-4, atol=1e-7)


def test_each_device_takes_its_own_fast_precision(model):
    extras = [["int8", "float16"], ["int8"], ["float16"]]
    members = [
        member.model_copy(update={"graphs": member.graphs | dict.fromkeys(keys, Graph(file="other.onnx"))})
        for member, keys in zip(model.card.members, extras, strict=True)
    ]
    card = model.card.model_copy(update={"members": members})
    assert served_precisions(card, "cpu") == ["int8", "int8", "float32"]
    assert served_precisions(card, "cuda") == ["float16", "float32", "float16"]


def test_a_closed_engine_says_so(model):
    engine = Engine(model.folder, model.card, "cpu")
    engine.warm()
    engine.close()
    engine.close()
    with pytest.raises(ModelError, match="has been closed"):
        engine.run(TILES)


def test_an_unknown_device_is_refused(model):
    with pytest.raises(UsageError, match="No device is called 'gpu'"):
        Engine(model.folder, model.card, "gpu")


@without_gpu
def test_auto_is_silent_without_a_gpu(model):
    script = "import pathlib; from histovote.model.model import Model; print(Model.open(pathlib.Path()).device)"
    done = subprocess.run([sys.executable, "-c", script], cwd=model.folder, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("cpu\n", "")


@without_gpu
def test_cuda_is_refused_without_a_gpu(model):
    with pytest.raises(DeviceError, match=r"Can't use the GPU: .*NVIDIA driver"):
        Engine(model.folder, model.card, "cuda")


@without_gpu
@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize("libraries", [None, "its libraries are missing"])
def test_a_gpu_that_does_not_work_is_never_taken(model, monkeypatch, caplog, libraries):
    monkeypatch.setattr(engines, "why_no_gpu", lambda: None)
    monkeypatch.setattr(engines, "why_no_libraries", lambda: libraries)
    with caplog.at_level(logging.WARNING):
        assert Engine(model.folder, model.card, "auto").device == "cpu"
    assert f"Running on the CPU, since the GPU can't be used: {libraries or ''}" in caplog.text
    with pytest.raises(DeviceError, match="Can't use the GPU"):
        Engine(model.folder, model.card, "cuda")
