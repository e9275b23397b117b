import numpy as np
import pytest

from histovote.heads.cached_embedder import CachedEmbedder
from histovote.registry import Registry
from histovote.runtime.cpu import CpuGraph
from histovote.runtime.graph_file import GraphFile
from histovote_train.config import load_recipe
from tests.synthetic import make_tiles


def outputs_of(name, folder, tiles):
    files = Registry().encoders.get(name).put_into(folder)
    return {precision: CpuGraph(GraphFile(folder, file)).run(tiles) for precision, file in files.items()}


RELEASED = {
    "kather-mobilenetv2": "be718777f55b",
    "kather-resnet18": "8f70e27e9d4a",
    "imagenet-efficientnet-b0": "38af06bde2b5",
}


@pytest.mark.parametrize("name", [*load_recipe("default").encoders, *RELEASED])
@pytest.mark.parametrize("size", [131, 224])
def test_the_feature_map_averages_to_the_embedding_at_any_size_and_precision(name, size, tmp_path):
    found = outputs_of(name, tmp_path, make_tiles(1, size=size)[0])
    exact = found["float32"]["embedding"]
    assert exact.shape == (4, Registry().encoders.get(name).record.embedding_size)
    for outputs in found.values():
        np.testing.assert_allclose(outputs["feature_map"].mean((1, 2)), outputs["embedding"], atol=1e-3)
        assert np.linalg.norm(outputs["embedding"] - exact) < 0.1 * np.linalg.norm(exact)


@pytest.mark.parametrize(("name", "digest"), RELEASED.items())
def test_a_released_encoder_never_changes(name, digest):
    assert digest in Registry().encoders.get(name).digest


@pytest.mark.parametrize(
    ("name", "tile", "wanted"),
    [("kather-resnet14-128", 256, 128), ("kather-resnet18", 200, 200), ("kather-resnet18", 300, 256)],
)
def test_training_reduces_a_tile_to_the_encoders_largest_input(name, tile, wanted, tmp_path):
    embedder = CachedEmbedder(Registry().encoders.get(name), tmp_path / "draft", tmp_path, tile, None, "cpu")
    assert embedder.input_size == wanted and embedder.has_map


@pytest.mark.parametrize("member", ["mobilenetv2", "resnet18"])
def test_the_kather_encoders_are_the_bundled_members(member, tmp_path):
    tiles = make_tiles(1, size=150)[0]
    features = CpuGraph(Registry().resolve("kather-crc@1").folder / f"{member}.float32.onnx").run(tiles)["features"]
    embedding = outputs_of(f"kather-{member}", tmp_path, tiles)["float32"]["embedding"]
    end = (embedding.shape[1] + features.shape[1]) // 2
    np.testing.assert_allclose(embedding[:, end - features.shape[1] : end], features, atol=0.01)
