"""Lets a member that relies on its lab's colours speak up on that lab's tiles, and give no opinion on others.

A linear gate learns to tell the features of training tiles from those of recoloured copies. It then pushes all of the
member's logits to about zero, and equal probabilities leave the product of the other members unchanged.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import layers
from numpy.typing import NDArray
from scipy.linalg import block_diag

from histovote.arrays import Floats, Pixels
from histovote.data.tile_store import Rows
from histovote.errors import InputError
from histovote.imaging.stain import StainMethod, fit_target, normalise
from histovote_train.augment import augment
from histovote_train.config.settings import Augment, MemberSettings
from histovote_train.fitting.examples import Examples
from histovote_train.fitting.loop import forward
from histovote_train.fitting.progress import say
from histovote_train.networks.blocks import Tensor
from histovote_train.run import Run
from histovote_train.voice import choose_voice

_MOST_TILES, _STEP, _TARGET_TILES = 2048, 64, 3
_OTHER_LABS = Augment(flips=True, stain=1, restain=0.7, thin=0.7, focus=0.5, jpeg=0.3)
_GATE = {"epochs": 30, "rate": 0.02, "label_smoothing": 0, "balance": "none", "augment": Augment()}

_WHISPER = 0.002
"""Abroad, the member's logits count this little, and not nothing, or its label would always be the first class."""

_LIFT = 3
"""Added to centred logits, so that a ReLU passes all that matter."""

_SLOPE = 3
"""What the logits lose for each unit of log-odds that the tile is foreign."""


def teach_abstaining(
    run: Run, name: str, settings: MemberSettings, network: keras.Model, others: Sequence[keras.Model]
) -> keras.Model:
    """The member with its gate, as loud at home as suits the `others` that it will be fused with."""
    say(f"{name}: learning to abstain on other labs' colours")
    pooled = network.get_layer("features").output
    front = keras.Model(network.input, pooled)
    seeds = keras.random.SeedGenerator(run.recipe.seed)

    def own_and_foreign(tiles: Rows, most: int) -> Examples:
        chosen = np.random.default_rng(run.recipe.seed).permutation(len(tiles))[:most]
        features: list[Floats] = []
        labels = []
        for start in range(0, len(chosen), _STEP):
            own = tiles[chosen[start : start + _STEP]]
            features += forward(front, np.concatenate([own, _recoloured(own, seeds, start // _STEP)]), name)
            labels += [0] * len(own) + [1] * len(own)
        return Examples(np.concatenate(features), np.array(labels))

    def build_gate() -> keras.Model:
        features = keras.Input(pooled.shape[1:])
        return keras.Model(features, layers.Dense(2, kernel_initializer="zeros")(features))

    train = own_and_foreign(run.train.inputs, _MOST_TILES)
    validation = own_and_foreign(run.validation.inputs, _MOST_TILES // 8)
    # Under the member's own folder, so that a member with other settings never resumes this gate.
    own = replace(run, folder=run.folder_for(name, settings))
    gate = own.fit(f"{name}-gate", settings.model_copy(update=_GATE), build_gate, train=train, validation=validation)
    head = [layer.get_weights() for layer in keras.Model(pooled, network.output).layers if layer.weights]

    def gated(voice: float) -> keras.Model:
        return keras.Model(network.input, _gated(pooled, head, gate.get_weights(), voice))

    return gated(choose_voice(run, name, gated(1), others))


def _recoloured(tiles: Pixels, seeds: keras.random.SeedGenerator, step: int) -> Floats:
    """In turn, far from the lab's colours, and normalised to some of its own: those look like home, and mislead."""
    if step % 2:
        method: StainMethod = "macenko" if step % 4 == 1 else "reinhard"
        with suppress(InputError):  # Those tiles show no stain to aim for.
            return normalise(tiles, fit_target(method, tiles[:_TARGET_TILES])).astype(np.float32)
    pixels, _ = augment(keras.ops.array(tiles, "float32"), None, _OTHER_LABS, seeds)
    return np.asarray(keras.ops.convert_to_numpy(pixels))


def _gated(features: Tensor, head: list[list[Floats]], gate: list[Floats], voice: float) -> Tensor:
    """`voice * relu(logits + LIFT - SLOPE * relu(foreign))`, in dense layers, which export with their class maps."""
    kernel, bias = (each - each.mean(-1, keepdims=True) for each in head[-1])
    (first_kernel, first_bias), *later = [*head[:-1], [kernel, bias + _LIFT]]
    foreign_kernel, foreign_bias = (np.diff(each) for each in gate)
    # `foreign` is one more unit of the head's first layer, which any later ones hand on.
    x = _dense(features, np.hstack([first_kernel, foreign_kernel]), np.hstack([first_bias, foreign_bias]), "relu")
    for own_kernel, own_bias in later:
        x = _dense(x, block_diag(own_kernel, 1), np.append(own_bias, 0), "relu")
    same, none = np.eye(len(bias)), np.zeros(len(bias))
    x = _dense(x, np.block([[same, same], [none - _SLOPE, none]]), np.tile(none, 2), "relu")
    return _dense(x, np.vstack([voice * same, _WHISPER * same]), none, None)


def _dense(x: Tensor, kernel: NDArray[Any], bias: NDArray[Any], activation: str | None) -> Tensor:
    layer = layers.Dense(len(bias), activation)
    x = layer(x)
    layer.set_weights([kernel, bias])
    return x
