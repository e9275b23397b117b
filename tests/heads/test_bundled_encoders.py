import numpy as np
import pytest

from histovote.registry import Registry
from histovote.runtime.cpu import CpuGraph
from histovote.runtime.graph_file import GraphFile
from histovote_train.config import load_recipe
from tests.synthetic import make_tiles


def outputs_of(name, folder, tiles):
    files = Registry().encoders.get(name).put_into(folder)
    return {precision: CpuGraph(GraphFile(folder, file)).run(tiles) for precision, file in files.items()}


@pytest.mark.parametrize("name", load_recipe("default").encoders)
@pytest.mark.parametrize("size", [131, 224])
def test_the_feature_map_averages_to_the_embedding_at_any_size_and_precision(name, size, tmp_path):
    found = outputs_of(name, tmp_path, make_tiles(1, size=size)[0])
    exact = found["float32"]["embedding"]
    assert exact.shape == (4, Registry().encoders.get(name).record.embedding_size)
    for outputs in found.values():
        np.testing.assert_allclose(outputs["feature_map"].mean((1, 2)), outputs["embedding"], atol=1e-3)
        assert np.linalg.norm(outputs["embedding"] - exact) < 0.1 * np.linalg.norm(exact)


@pytest.mark.parametrize("member", ["mobilenetv2", "resnet18"])
def test_the_kather_encoders_are_the_bundled_members(member, tmp_path):
    tiles = make_tiles(1, size=150)[0]
    features = CpuGraph(Registry().resolve("kather-crc@1").folder / f"{member}.float32.onnx").run(tiles)["features"]
    embedding = outputs_of(f"kather-{member}", tmp_path, tiles)["float32"]["embedding"]
    end = (embedding.shape[1] + features.shape[1]) // 2
    np.testing.assert_allclose(embedding[:, end - features.shape[1] : end], features, atol=0.01)
