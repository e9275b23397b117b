"""Horizontal voting: one network is fitted, and each of its last epochs becomes a member."""

from functools import partial
from pathlib import Path
from typing import Annotated

import keras
import numpy as np
from keras import layers, ops
from pydantic import Field, PositiveInt

from histovote.errors import UsageError
from histovote.model.fusion import FLOOR, floored_log
from histovote.records import Record
from histovote_train.config import MemberSettings
from histovote_train.fitting import History, probabilities, restore_checkpoint, save_checkpoint
from histovote_train.run import Run


class Options(Record):
    last: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (5, 10, 15)
    """How many of the last epochs vote. Validation tiles choose among these."""


def train(run: Run) -> dict[str, keras.Model]:
    options = run.options(Options)
    if len(run.recipe.members) != 1:
        raise UsageError("bad_recipe", "The method hve takes one member, whose last epochs vote.")
    [(name, settings)] = run.recipe.members.items()
    counts = sorted({min(count, settings.epochs) for count in options.last})
    kept = range(settings.epochs, settings.epochs - counts[-1], -1)
    build = partial(build_plain, settings, run.tile_size, len(run.classes))

    def snapshot(epoch: int) -> Path:
        return run.folder_for(name, settings) / f"epoch-{epoch}.safetensors"

    def keep(network: keras.Model, history: History) -> None:
        if len(history) in kept:
            save_checkpoint(snapshot(len(history)), network.weights, history)

    run.fit(name, settings, build, after_epoch=keep)
    networks = [build() for _ in kept]
    for epoch, network in zip(kept, networks, strict=True):
        restore_checkpoint(snapshot(epoch), network.weights)

    run.baselines["last-epoch"] = networks[0]
    labels, merits = run.validation.labels, {}
    for count in counts:
        run.baselines[f"last-{count}"] = voting = _voting(networks[:count])
        vote = probabilities(voting, run.validation.inputs, "voting")
        merits[count] = (vote.argmax(1) == labels).mean(), floored_log(vote[np.arange(len(labels)), labels]).mean()
    chosen = max(counts, key=merits.__getitem__)  # The most accurate, and then the one with the least loss.
    tried = ", ".join(f"{count}: {accuracy:.1%}" for count, (accuracy, _) in merits.items())
    run.notes.append(f"The last {chosen} epochs vote, chosen by validation accuracy ({tried}).")
    return {f"epoch-{epoch}": network for epoch, network in zip(kept[:chosen], networks, strict=False)}


def _voting(networks: list[keras.Model]) -> keras.Model:
    tiles = keras.Input(networks[0].input_shape[1:])
    votes = ops.stack([ops.softmax(network(tiles)) for network in networks])
    return keras.Model(tiles, ops.log(ops.mean(votes, axis=0) + float(FLOOR)))


# The twelve-layer CNN of the horizontal voting paper. Its table of layers is lost, so the widths are ours.

_WIDTHS = (16, 32, 32, 32)
_MIN_SIZE = 46
"""What four unpadded convolutions and pools reduce to one pixel."""


def build_plain(settings: MemberSettings, tile_size: int, classes: int) -> keras.Model:
    """Four convolutions with their max pools, a flattening, the hidden dense layers, and the logits."""
    tiles = keras.Input((tile_size, tile_size, 3), name="tiles")
    x = layers.Rescaling(1 / 127.5, offset=-1)(tiles)
    if (size := max(settings.input_size or tile_size, _MIN_SIZE)) != tile_size:
        x = layers.Resizing(size, size)(x)
    for width in _WIDTHS:
        x = layers.MaxPooling2D(2)(layers.Conv2D(width, 3, activation="relu")(x))
    x = layers.Flatten(name="features")(x)
    for width in settings.hidden:
        x = layers.Dense(width, activation="relu")(x)
    x = layers.Dropout(settings.dropout)(x) if settings.dropout else x
    return keras.Model(tiles, layers.Dense(classes, name="logits")(x))
