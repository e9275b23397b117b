"""Teaches a member that relies on its lab's colours to give no opinion on other labs' tiles.

Its backbone stays as it is. A new head learns the labels from the features of training tiles, and equal probabilities
from those of recoloured copies. Equal probabilities leave the product of the other members unchanged.
"""

from functools import partial

import keras
import numpy as np

from histovote.arrays import Floats, Pixels
from histovote.evaluation.store import Rows
from histovote_train.augment import augment
from histovote_train.dataset import evenly
from histovote_train.fitting.examples import NO_CLASS, Examples
from histovote_train.fitting.loop import forward
from histovote_train.fitting.progress import say
from histovote_train.networks.classifier import add_dense_head
from histovote_train.run import Run
from histovote_train.settings import Augment, MemberSettings

_MOST_TILES, _STEP = 4096, 64
_OTHER_LABS = Augment(flips=True, stain=1, restain=0.7, thin=0.7, focus=0.5, jpeg=0.3)
_HEAD = {"hidden": (128,), "epochs": 30, "rate": 0.003, "label_smoothing": 0, "balance": "none", "augment": Augment()}


def teach_abstaining(run: Run, name: str, settings: MemberSettings, network: keras.Model) -> keras.Model:
    say(f"{name}: learning to abstain on other labs' colours")
    features = network.get_layer("features").output
    front = keras.Model(network.input, features)
    seeds = keras.random.SeedGenerator(run.recipe.seed)

    def read(tiles: Rows) -> Floats:
        return np.concatenate(list(forward(front, tiles, name)))

    chosen = evenly(len(run.train), _MOST_TILES)
    parts = (run.train.inputs[chosen[start : start + _STEP]] for start in range(0, len(chosen), _STEP))
    own, foreign = zip(*((read(tiles), read(_recoloured(tiles, seeds))) for tiles in parts), strict=True)
    labels = np.concatenate([run.train.labels[chosen], np.full(len(chosen), NO_CLASS)])

    head_settings = settings.model_copy(update=_HEAD)
    head = run.fit(
        f"{name}-head",
        head_settings,
        partial(_build_head, features.shape[-1], head_settings, len(run.classes)),
        train=Examples(np.concatenate([*own, *foreign]), labels),
        validation=Examples(read(run.validation.inputs), run.validation.labels),
    )
    for layer in head.layers[1:]:
        features = layer(features)
    return keras.Model(network.input, features)


def _recoloured(tiles: Pixels, seeds: keras.random.SeedGenerator) -> Floats:
    pixels, _ = augment(keras.ops.array(tiles, "float32"), None, _OTHER_LABS, seeds)
    return np.asarray(keras.ops.convert_to_numpy(pixels))


def _build_head(width: int, settings: MemberSettings, classes: int) -> keras.Model:
    features = keras.Input((width,))
    return keras.Model(features, add_dense_head(features, settings, classes))
