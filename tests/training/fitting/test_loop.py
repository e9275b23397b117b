import keras
import numpy as np
import pytest
from keras import layers

from histovote.errors import ModelError
from histovote_train.config import Augment, MemberSettings
from histovote_train.fitting import Examples, fit
from histovote_train.networks.classifier import add_head
from tests.synthetic import make_tiles

TRAIN, VALIDATION = (Examples(*make_tiles(8, size=16, seed=seed)) for seed in (0, 1))


class KilledError(Exception):
    pass


def fitted(folder, *, frozen=False, train=TRAIN, after_epoch=None, **changes):
    settings = MemberSettings(**{"epochs": 4, "batch_size": 8, "rate": 0.02, "dropout": 0.1, **changes})
    keras.utils.set_random_seed(0)
    tiles = keras.Input((16, 16, 3))
    x = layers.Conv2D(8, 3, trainable=not frozen)(layers.Rescaling(1 / 64, -2)(tiles))
    x = layers.ReLU()(layers.BatchNormalization(momentum=0.5, trainable=not frozen)(x))
    network = keras.Model(tiles, add_head(x, settings, 4))
    history = fit(network, settings, train, VALIDATION, folder, name="tiny", seed=0, after_epoch=after_epoch)
    return np.concatenate([each.ravel() for each in network.get_weights()]), history


@pytest.mark.parametrize(
    "changes",
    [
        {"schedule": "cosine", "augment": Augment(flips=True, stain=0.5), "average": 0.5},
        {"schedule": "plateau", "optimizer": "sgd", "frozen": True},
    ],
)
def test_a_killed_fit_ends_as_an_unbroken_one_does(tmp_path, changes):
    def kill(history):
        if len(history) == 3:
            raise KilledError

    whole, whole_history = fitted(tmp_path / "whole", **changes)
    with pytest.raises(KilledError):
        fitted(tmp_path / "broken", after_epoch=kill, **changes)
    redone = []
    resumed, history = fitted(tmp_path / "broken", after_epoch=lambda so_far: redone.append(len(so_far)), **changes)

    assert redone == [3, 4]
    np.testing.assert_allclose(resumed, whole, atol=1e-5)
    assert [epoch["loss"] for epoch in history] == pytest.approx([epoch["loss"] for epoch in whole_history], abs=1e-5)
    assert history[-1]["val_loss"] < history[0]["val_loss"]


def test_a_frozen_backbone_sees_each_tile_once_and_a_finished_fit_none(tmp_path):
    class Counted(np.ndarray):
        read = 0

        def __getitem__(self, chosen):
            rows = np.asarray(self)[chosen]
            Counted.read += len(rows)
            return rows

    train = Examples(TRAIN.inputs.view(Counted), TRAIN.labels)
    first, again = (fitted(tmp_path, frozen=True, train=train)[0] for _ in range(2))
    assert Counted.read == len(train)
    assert np.array_equal(first, again)


def test_a_diverged_fit_stops_and_says_so(tmp_path):
    with pytest.raises(ModelError, match="lower rate"):
        fitted(tmp_path, optimizer="sgd", rate=1e30)
