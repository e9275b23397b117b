import keras
import numpy as np
import pytest
from keras import layers

from histovote_train.config import MemberSettings
from histovote_train.fitting import Learner, shrink_batch


class Side(layers.Layer):
    """Answers with the side of what it was shown."""

    def call(self, x):
        return keras.ops.mean(x, axis=(1, 2)) * 0 + x.shape[1]


@pytest.mark.parametrize(("resized", "seen"), [(False, 96), (True, 128)])
def test_only_training_sees_crops_and_never_enlarged_ones(resized, seen):
    tiles = keras.Input((128, 128, 3))
    sides = Side()(tiles)
    if resized:
        sides = sides + 0 * Side()(layers.Resizing(64, 64)(tiles))
    learner = Learner(keras.Model(tiles, sides), MemberSettings(crop=96), steps=1, seed=0)
    batch = np.zeros((2, 128, 128, 3), np.uint8), np.zeros(2, np.int32)
    assert [float(learner(batch, training=training)[0][0, 0]) for training in (True, False)] == [seen, 128]


@pytest.mark.parametrize(("examples", "size"), [(100_000, 64), (1536, 64), (384, 16), (20, 8)])
def test_a_small_set_gets_smaller_and_gentler_steps(examples, size):
    settings = shrink_batch(MemberSettings(batch_size=64, rate=0.064, least_steps=24), examples)
    assert (settings.batch_size, settings.rate) == (size, pytest.approx(size / 1000))


def test_a_recipe_keeps_its_batch_and_rate_unless_it_asks():
    settings = MemberSettings(batch_size=64)
    assert shrink_batch(settings, 20) == settings
