"""ONNX files as sources, and the cheaper precisions. None of this needs PyTorch."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import histovote
from histovote.cli.main import main
from histovote.registry import Registry
from histovote.registry.encoder import lowest_cosine
from histovote.registry.graphs import read_graph
from histovote.runtime.cpu import CpuGraph
from tests.registry.networks import (
    SIZE,
    TOKEN_WEIGHTS,
    add_transformer,
    features,
    tokens,
    write_network,
    write_transformer,
)
from tests.synthetic import make_tiles, write_dataset

TILES = make_tiles(2, size=SIZE, seed=7)[0][:7]
TOKENS = tokens(TILES)
POOLED = {"class": TOKENS[:, 0], "mean": TOKENS[:, 5:].mean(1)}
POOLED["class+mean"] = np.hstack([POOLED["class"], POOLED["mean"]])


@pytest.fixture
def run(tmp_path):
    return lambda *words: CliRunner().invoke(main, ["encoders", *map(str, words), "--registry", tmp_path / "registry"])


@pytest.mark.parametrize("pooling", POOLED)
@pytest.mark.parametrize("export", [{}, {"batch": 2}, {"save_as_external_data": True, "size_threshold": 0}])
def test_the_embedding_is_the_files_own(run, tmp_path, pooling, export):
    (source := tmp_path / "source").mkdir()
    path = write_transformer(source / "net.onnx", **export)
    result = run("add", path, "--name", "tiny", "--preprocess", "signed", "--pool", pooling)
    assert result.exit_code == 0, result.output
    for file in source.iterdir():
        file.unlink()
    encoder = histovote.load_encoder("tiny", tmp_path / "registry")
    np.testing.assert_allclose(encoder.embed(TILES), POOLED[pooling], atol=1e-4)
    graph = CpuGraph(Registry(tmp_path / "registry").encoders.get("tiny").graph("float32"))
    assert graph.session.get_outputs()[0].shape == ["N", encoder.embedding_size]


def test_a_vector_needs_no_pooling(run, tmp_path):
    model = onnx.load(write_network(tmp_path / "net.onnx"))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("features", onnx.TensorProto.FLOAT, ["N", 6]))
    onnx.save(model, tmp_path / "net.onnx")
    assert run("add", tmp_path / "net.onnx", "--name", "tiny", "--preprocess", "unit").exit_code == 0
    found = histovote.load_encoder("tiny", tmp_path / "registry").embed(TILES)
    np.testing.assert_allclose(found, features(TILES.transpose(0, 3, 1, 2) / 255), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--output tokens --pool class", "--preprocess"),
        ("--preprocess signed --pool class", "--output. It has: tokens [21, 32], map [32, 4, 4]"),
        ("--preprocess signed --output tokens", "21 tokens"),
        ("--preprocess signed --output map --input-size 32", "16 x 16"),
        ("--preset nothing", "Presets: uni"),
    ],
)
def test_what_a_file_does_not_say_is_asked_for(run, tmp_path, options, message):
    path = write_transformer(tmp_path / "net.onnx", outputs=("tokens", "map"))
    result = run("add", path, "--name", "tiny", *options.split())
    assert result.exit_code == 2 and message in result.output
    assert "tiny" not in run("list").output


def test_a_network_that_mixes_tiles_is_not_kept(run, tmp_path):
    result = run("add", write_network(tmp_path / "net.onnx", mix=True), "--name", "tiny", "--preprocess", "unit")
    assert result.exit_code == 1 and "one embedding for every tile" in result.output


def test_list_and_remove(run, tmp_path):
    add_transformer(Registry(tmp_path / "registry"), tmp_path, licence="MIT")
    damaged = add_transformer(Registry(tmp_path / "registry"), tmp_path, "damaged")
    (damaged.folder / "encoder.json").write_text("{")
    rows = {row["name"]: row for row in json.loads(run("list", "--format", "json").output)}
    assert (rows["tiny"]["licence"], rows["tiny"]["embedding_size"], rows["tiny"]["source"]) == ("MIT", 32, "net.onnx")
    assert "Can't read" in rows["damaged"]["problem"] and rows["kather-resnet18"]["bundled"]
    assert run("remove", "damaged").exit_code == 0
    assert "damaged" not in run("list").output and "tiny" in run("list").output


def test_cheaper_precisions_need_real_tiles_and_stay_close(tmp_path):
    registry = Registry(tmp_path / "registry")
    assert list(add_transformer(registry, tmp_path, "plain").record.graphs) == ["float32"]
    encoder = add_transformer(registry, tmp_path, tiles=write_dataset(tmp_path / "tiles", 3))
    for precision, operator in (("int8", "MatMulIntegerToFloat"), ("float16", "Cast")):
        graph = CpuGraph(encoder.graph(precision))
        together = graph.feed({"tiles": TILES}, ["embedding"])["embedding"]
        assert lowest_cosine(together, POOLED["class"]) > 0.9995 and encoder.record.graphs[precision].cosine > 0.9995
        assert not np.allclose(together, POOLED["class"], atol=1e-5)
        alone = graph.feed({"tiles": TILES[3:4]}, ["embedding"])["embedding"]
        np.testing.assert_allclose(alone, together[3:4], atol=1e-5)
        assert operator in {node.op_type for node in read_graph(encoder.folder / f"{precision}.onnx").graph.node}
    # The CPU's runtime would mend a graph whose types don't agree, and a GPU's would not.
    onnx.shape_inference.infer_shapes(onnx.load(encoder.folder / "float16.onnx"), check_type=True, strict_mode=True)


def test_a_graph_that_overflows_float16_is_not_kept_in_it(tmp_path, monkeypatch):
    # Each weight fits float16, and so do the inputs and the result. Only the hidden layer's values don't.
    for name, factor in {"up": 5e4, "down": 2e-5}.items():
        monkeypatch.setitem(TOKEN_WEIGHTS, name, TOKEN_WEIGHTS[name] * np.float32(factor))
    encoder = add_transformer(Registry(tmp_path / "registry"), tmp_path, tiles=write_dataset(tmp_path / "tiles", 3))
    assert set(encoder.record.graphs) == {"float32", "int8"} and not list(encoder.folder.glob("float16*"))
