"""Horizontal voting: one network is fitted, and each of its last epochs becomes a member."""

from functools import partial
from pathlib import Path
from typing import Annotated

import keras
import numpy as np
from keras import ops
from pydantic import Field, PositiveInt

from histovote.errors import UsageError
from histovote.model.fusion import FLOOR, floored_log, fuse
from histovote.records import Record
from histovote_train.fitting import checkpoint
from histovote_train.fitting.loop import probabilities
from histovote_train.networks.plain import build_plain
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

    def keep(network: keras.Model, history: checkpoint.History) -> None:
        if len(history) in kept:
            checkpoint.save(snapshot(len(history)), network.weights, history)

    run.fit(name, settings, build, after_epoch=keep)
    networks = [build() for _ in kept]
    for epoch, network in zip(kept, networks, strict=True):
        checkpoint.restore(snapshot(epoch), network.weights)

    run.baselines["last-epoch"] = networks[0]
    run.baselines |= {f"last-{count}": _voting(networks[:count]) for count in counts}
    chosen = _choose(run, networks, counts)
    return {f"epoch-{epoch}": network for epoch, network in zip(kept[:chosen], networks, strict=False)}


def _choose(run: Run, networks: list[keras.Model], counts: list[int]) -> int:
    """The count whose vote is right most often on validation tiles, and then has the least loss."""
    labels = run.validation.labels
    answers = np.stack([probabilities(network, run.validation.inputs, "voting") for network in networks], axis=1)
    merits = {}
    for count in counts:
        vote = fuse(answers[:, :count], "mean").probabilities
        merits[count] = (vote.argmax(1) == labels).mean(), floored_log(vote[np.arange(len(labels)), labels]).mean()
    chosen = max(counts, key=merits.__getitem__)
    tried = ", ".join(f"{count}: {accuracy:.1%}" for count, (accuracy, _) in merits.items())
    run.notes.append(f"The last {chosen} epochs vote, chosen by validation accuracy ({tried}).")
    return chosen


def _voting(networks: list[keras.Model]) -> keras.Model:
    tiles = keras.Input(networks[0].input_shape[1:])
    votes = ops.stack([ops.softmax(network(tiles)) for network in networks])
    return keras.Model(tiles, ops.log(ops.mean(votes, axis=0) + float(FLOOR)))
