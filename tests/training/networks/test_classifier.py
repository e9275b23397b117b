import json
from pathlib import Path

import keras
import numpy as np
import pytest
from safetensors.numpy import save_file

from benchmarks.ports import PORTS, digest, our_map, probe
from histovote.errors import InputError, UsageError
from histovote_train.config import MemberSettings
from histovote_train.networks import weights as timm_weights
from histovote_train.networks.classifier import build_classifier
from tests.synthetic import make_tiles

TIMM = json.loads((Path(__file__).parent / "timm_features.json").read_text())


def build(size=32, **settings):
    return build_classifier(MemberSettings(**{"backbone": "vgg16", "stages": 1, **settings}), size, 3)


@pytest.fixture
def checkpoint(tmp_path):
    """VGG's first stage, in PyTorch's names and order of axes."""
    random = np.random.default_rng(0)
    shapes = {"0.weight": (64, 3, 3, 3), "0.bias": (64,), "2.weight": (64, 64, 3, 3), "2.bias": (64,)}
    values = {f"features.{key}": random.normal(size=shape).astype(np.float32) for key, shape in shapes.items()}
    save_file(values, tmp_path / "vgg.safetensors")
    return tmp_path / "vgg.safetensors", values


@pytest.mark.usefixtures("real_data")
@pytest.mark.parametrize("name", PORTS)
def test_a_port_gives_the_features_that_timm_does(name):
    assert digest(our_map(name, probe())) == pytest.approx(TIMM[name], rel=1e-4, abs=1e-5)


def test_a_local_file_fills_the_backbone(checkpoint):
    path, values = checkpoint
    kernel, bias = build(weights=str(path)).get_layer("features-0").get_weights()
    assert kernel[0, 2, 1, 7] == values["features.0.weight"][7, 1, 0, 2]
    assert np.array_equal(bias, values["features.0.bias"])


@pytest.mark.parametrize("settings", [{"backbone": "resnet18"}, {"stages": 2}])
def test_a_file_that_lacks_a_layer_is_refused(checkpoint, settings):
    with pytest.raises(InputError, match="another backbone"):
        build(weights=str(checkpoint[0]), **settings)


@pytest.mark.parametrize("content", [None, b"", b"<html>Sign in</html>"])
def test_a_file_that_holds_no_weights_is_refused(tmp_path, content):
    if content is not None:
        (tmp_path / "w").write_bytes(content)
    with pytest.raises(InputError, match="safetensors"):
        build(weights=str(tmp_path / "w"))


def test_a_failed_download_never_means_random_weights(monkeypatch):
    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr(timm_weights, "hf_hub_download", offline)
    with pytest.raises(InputError, match=r"closed network.*weights=FILE"):
        build()


def test_an_unknown_backbone_lists_the_known_ones():
    with pytest.raises(UsageError, match="resnet18"):
        build(backbone="alexnet")


@pytest.mark.parametrize(("freeze", "learning"), [(0, 5), (1, 3), ("all", 1)])
def test_frozen_stages_dont_learn(freeze, learning):
    network = build(weights="random", stages=2, freeze=freeze)
    assert len(network.trainable_weights) == 2 * learning


def test_tiles_too_small_for_a_backbone_are_enlarged():
    assert build(16, weights="random", stages=None).get_layer("feature_map").output.shape[1:] == (1, 1, 512)


def test_a_standardised_member_ignores_a_tint():
    tiles = make_tiles(1, size=32)[0].astype(np.float32)
    network = build(weights="random", colour="standardised")
    plain, tinted = (keras.ops.convert_to_numpy(network(each)) for each in (tiles, tiles - [20, 0, 9]))
    np.testing.assert_allclose(plain, tinted, atol=1e-3)
