"""Each test also runs without the call that ONNX Runtime 1.23 lacks. CI runs them on that release too."""

import tempfile

import numpy as np
import onnxruntime
import pytest

import histovote
from histovote.files import hash_file
from histovote.model.integrity import self_test_tiles
from histovote.registry import Registry
from histovote.runtime.cpu import CpuGraph
from histovote.runtime.graph_builder import GraphBuilder
from histovote.runtime.graph_file import GraphFile

IN_MEMORY = "add_external_initializers_from_files_in_memory"
ROWS = np.arange(4096, dtype=np.float32)[None]


@pytest.fixture(autouse=True, params=["as installed", "from files"])
def _runtime(request, monkeypatch):
    if request.param == "from files":
        if not hasattr(onnxruntime.SessionOptions, IN_MEMORY):
            pytest.skip("the same as installed")
        monkeypatch.delattr(onnxruntime.SessionOptions, IN_MEMORY)


def write_sum(folder):
    graph = GraphBuilder()
    graph.output("y", graph.add("Add", graph.input("x", ["N", 4096]), ROWS))
    (folder / "inner").mkdir(parents=True)
    graph.write(folder / "inner/sum.onnx", "sum.weights")
    return {f"inner/{path.name}": hash_file(path) for path in (folder / "inner").iterdir()}


@pytest.mark.parametrize("written", [bytes(ROWS.nbytes), b""], ids=["zeroed", "truncated"])
def test_overwriting_loaded_files_changes_no_answer_and_no_copy_is_left(tmp_path, monkeypatch, written):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    hashes = write_sum(tmp_path)
    graph = CpuGraph(GraphFile(tmp_path, "inner/sum.onnx", hashes))
    for name in hashes:
        (tmp_path / name).write_bytes(written)
    np.testing.assert_array_equal(graph.feed({"x": ROWS}, ["y"])["y"], 2 * ROWS)
    assert not list(scratch.iterdir())


def test_weights_without_a_hash_are_never_read(tmp_path, monkeypatch):
    hashes = write_sum(tmp_path)
    del hashes["inner/sum.weights"]
    monkeypatch.chdir(tmp_path / "inner")
    with pytest.raises(Exception, match=r"sum\.weights"):
        CpuGraph(GraphFile(tmp_path, "inner/sum.onnx", hashes))


def test_every_bundled_model_and_encoder_loads():
    registry = Registry()
    for version in registry.versions("kather-crc"):
        version.verify()
    for name in registry.encoders.names():
        embeddings = histovote.load_encoder(name, device="cpu").embed(self_test_tiles(224)[:2])
        assert np.isfinite(embeddings).all() and (embeddings[0] != embeddings[1]).any()
