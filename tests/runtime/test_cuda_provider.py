"""Every kind of model is placed, bound and run by the CUDA provider, on a stand-in that computes nothing."""

from pathlib import Path

import numpy as np
import pytest

import histovote
from histovote.registry import Registry
from histovote.registry.import_settings import PREPROCESSING, ImportSettings
from histovote.registry.onnx_import import import_onnx
from histovote.runtime.graph_builder import GraphBuilder
from tests.registry.networks import SIZE, add_transformer, write_network
from tests.runtime import stand_in
from tests.synthetic import write_dataset

STORED = Path(__file__).parents[1] / "registry"
RELEASED = {
    "format 1": ("toy", STORED / "format_1"),
    "format 2": ("lab", STORED / "format_2"),
    **{f"{name}, format 2": (name, STORED / "converted") for name in ("imported", "adapted", "head")},
}
BUNDLED = [str(version) for version in Registry(STORED / "format_1").versions("kather-crc")]
MADE = ["heads", "on-added", "adapted-heads", "adapted-networks", "imported", "looped"]


@pytest.fixture(scope="module")
def made(on_stand_in, tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    registry, tiles = Registry(folder / "registry"), write_dataset(folder / "tiles", 6, ("tumor", "stroma"))
    add_transformer(registry, folder, tiles=tiles)
    options = {"registry": registry.root, "device": "cpu"}
    histovote.train(tiles, "heads", **options)
    histovote.train(tiles, "on-added", encoders="tiny", **options)
    others = write_dataset(folder / "others", 6, ("tumor", "stroma"), seed=500)
    histovote.train(others, "adapted-heads", parent="on-added", **options)
    histovote.train(others, "adapted-networks", parent="kather-crc@2", mpp=1.2, **options)
    for name, style in {"imported": {}, "looped": {"shape": (3, 3, SIZE, SIZE), "rows": 3}}.items():
        settings = ImportSettings(("a", "b", "c"), PREPROCESSING["unit"])
        import_onnx(registry, [write_network(folder / "net.onnx", **style)], name, settings)
    return registry.root


@pytest.fixture(scope="module")
def used(on_stand_in, made):
    return on_stand_in(stand_in.use_models, {ref: (ref, made) for ref in (*BUNDLED, *MADE)} | RELEASED)


@pytest.mark.parametrize("kind", [*BUNDLED, *MADE, *RELEASED])
def test_every_kind_of_model_runs_through_the_provider(used, kind):
    found = used[kind]
    assert found["device"] == "cuda" and found["predict"] and found["explain"]
    assert found["gap"] < 0.25  # The CPU serves int8.
    assert not {"feature_map", "class_maps"} & {name for run in found["predict"] for name in run["outputs"]}


@pytest.mark.parametrize(("kind", "output"), [("kather-crc@2", "class_maps"), ("heads", "feature_map")])
def test_bundled_networks_replay_and_give_maps_when_asked(used, kind, output):
    assert all(run["replays"] and output in run["outputs"] for run in used[kind]["explain"])


def test_every_encoder_embeds_through_the_provider(on_stand_in, made):
    store = Registry(made).encoders
    found = on_stand_in(stand_in.use_encoders, store.names(), made)
    assert len(found) >= 4 and {run["file"] for run in found["tiny"]["runs"]} == {"float16.onnx"}
    for name, each in found.items():
        assert each["shape"] == [4, store.get(name).record.embedding_size]
        assert {output for run in each["runs"] for output in run["outputs"]} == {"embedding"}


def write_dense(path, width, side=1):
    """An encoder of 32 px tiles with `12,288 * width` bytes of weights, whose map is `side` cells wide."""
    graph = GraphBuilder()
    pixels = graph.add("Cast", graph.add("Flatten", graph.input("tiles", ["N", 32, 32, 3], np.uint8)), to=1)
    graph.output("embedding", graph.add("MatMul", pixels, np.ones((3072, width), np.float32)), ["N", width])
    cells = graph.add("Mul", graph.add("Reshape", "embedding", [-1, 1, 1, width]), np.ones((side, side, 1)))
    graph.output("feature_map", cells, ["N", side, side, width])
    graph.write(path, "dense.weights")
    return path


def test_a_large_network_is_held_once(on_stand_in, tmp_path):
    weights = 12_288 * 4096
    found = on_stand_in(stand_in.count_bytes, write_dense(tmp_path / "dense.onnx", 4096), 32)
    assert weights <= found["loaded"] <= found["feature_map"] < 1.6 * weights


def test_a_map_gets_its_buffer_and_its_cuda_graph_only_when_asked_for(on_stand_in, tmp_path):
    found = on_stand_in(stand_in.count_bytes, write_dense(tmp_path / "dense.onnx", 16, side=32), 32)
    assert found["feature_map"] - found["embedding"] >= 128 * 32 * 32 * 16 * 4
    assert found["captures"] == 4 and found["replays"] >= 2


def test_a_failure_names_its_graph_and_its_own_cause(on_stand_in, tmp_path):
    wrong_size = on_stand_in(stand_in.failure, write_dense(tmp_path / "dense.onnx", 16), 8)
    assert "dense.onnx" in wrong_size and "invalid dimensions" in wrong_size and "install" not in wrong_size
    # The stand-in has no cuDNN.
    no_library = on_stand_in(stand_in.failure, STORED / "format_2/_encoders/tiny/float32.onnx", 32)
    assert "libcudnn" in no_library and "install histovote[cuda]" in no_library
