from functools import partial

import keras
import numpy as np
import pytest

from histovote_train.export.class_maps import dense_head
from histovote_train.fitting.examples import Examples
from histovote_train.networks.classifier import build_classifier
from histovote_train.run import Run
from histovote_train.settings import MemberSettings, Recipe
from tests.synthetic import CLASSES, make_tiles


@pytest.mark.parametrize(
    ("backbone", "size", "shape"),
    [
        ("mobilenetv4", 150, (5, 5, 32 + 32 + 192 + 576 + 960)),
        ("resnet18", 33, (2, 2, 64 + 64 + 128 + 256 + 512)),
        ("vgg16", 40, (1, 1, 64 + 128 + 256 + 3 * 512)),
    ],
)
def test_every_resolution_joins_one_map_that_can_be_explained(backbone, size, shape):
    network = build_classifier(MemberSettings(backbone=backbone, weights="random", scales=True), size, 3)
    assert network.get_layer("feature_map").output.shape[1:] == shape
    assert dense_head(network)


def test_a_frozen_member_learns_from_standardised_features(tmp_path):
    frozen = {"freeze": "all", "scales": True, "hidden": (64,), "epochs": 20}
    settings = MemberSettings(backbone="mobilenetv4", weights="random", stages=2, **frozen)
    train, validation = (Examples(*make_tiles(count, CLASSES[:3], 32, seed)) for seed, count in enumerate((32, 8)))
    run = Run(Recipe(members={"frozen": settings}), CLASSES[:3], 32, train, validation, tmp_path)

    network = run.fit("frozen", settings, partial(build_classifier, settings, 32, 3))

    features = keras.Model(network.input, network.get_layer("features").output).predict_on_batch(train.inputs)
    assert np.abs(features.mean(0)).max() < 1e-2
    assert 0.8 < np.median(features.std(0)) <= 1
    assert np.mean(network.predict_on_batch(validation.inputs).argmax(1) == validation.labels) > 0.9
