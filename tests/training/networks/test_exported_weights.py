import keras
import numpy as np
import onnx
import pytest

from histovote.errors import InputError
from histovote.registry import Registry
from histovote.runtime.graph_builder import GraphBuilder
from histovote_train.config import MemberSettings
from histovote_train.networks.blocks import BatchNorm
from histovote_train.networks.classifier import build_classifier
from histovote_train.networks.weights import unfold_batch_norms
from tests.synthetic import make_tiles

TILES = make_tiles(1, size=150)[0]


def graph(member):
    return Registry().resolve("kather-crc@1").folder / f"{member}.float32.onnx"


def build(member, **settings):
    return build_classifier(MemberSettings(**{"backbone": member, "weights": str(graph(member)), **settings}), 150, 8)


@pytest.mark.parametrize(("member", "stages"), [("mobilenetv2", 4), ("resnet18", 3)])
def test_a_network_starts_with_the_published_answers_in_both_modes(member, stages):
    expected = GraphBuilder.read(onnx.load(graph(member))).run(TILES)["probabilities"]
    network, tiles = build(member, stages=stages, freeze=1), TILES.astype(np.float32)
    unfold_batch_norms(network, tiles)
    for training in (False, True):
        np.testing.assert_allclose(keras.ops.softmax(network(tiles, training=training)), expected, atol=5e-3)


@pytest.mark.parametrize("settings", [{"stages": 4}, {"backbone": "mobilenetv4", "stages": 1}])
def test_a_member_that_lacks_a_layer_is_refused(settings):
    with pytest.raises(InputError, match="same backbone"):
        build("resnet18", **settings)


def test_the_fused_batch_norm_learns_as_that_of_keras_does():
    maps = np.random.default_rng(0).normal(3, 2, (8, 20, 20, 5)).astype(np.float32)
    ours, theirs = BatchNorm(momentum=0.9), keras.layers.BatchNormalization(momentum=0.9)
    np.testing.assert_allclose(ours(maps, training=True), theirs(maps, training=True), atol=1e-4)
    np.testing.assert_allclose(ours.get_weights(), theirs.get_weights(), atol=1e-3)
