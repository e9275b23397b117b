"""Fits a network, saving each epoch, so that a killed run carries on where it stopped."""

import ctypes
import math
import platform
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from histovote.arrays import Floats
from histovote.data.tile_store import AnyArray, DiskArray, in_batches
from histovote.errors import ModelError
from histovote.evaluation.predictions import Predictions
from histovote.imaging.stain import StainTarget, normalise
from histovote.model.fusion import softmax
from histovote.progress import Progress
from histovote_train.augment import augment
from histovote_train.config.settings import Augment, MemberSettings
from histovote_train.fitting import checkpoint
from histovote_train.fitting.checkpoint import History
from histovote_train.fitting.examples import Batches, Examples
from histovote_train.fitting.learner import Learner, mixed_precision, plateau_rate, shrink_batch
from histovote_train.networks.exported_weights import is_exported, unfold_batch_norms

_FORWARD_BATCH = 32

say = Progress().say


def fit(
    network: keras.Model,
    settings: MemberSettings,
    train: Examples,
    validation: Examples,
    folder: Path,
    *,
    name: str,
    seed: int,
    after_epoch: Callable[[History], None] | None = None,
    features: Path | None = None,
) -> History:
    """Leaves the fitted weights in `network`. What `folder` already holds of this fit is not done again.

    Fits with the same frozen backbone and the same inputs may share a folder of `features`.
    """
    finished, latest = folder / "finished.safetensors", folder / "latest.safetensors"
    if finished.exists():
        say(f"{name}: already fitted")
        return checkpoint.restore(finished, network.weights)

    learning = network
    if parts := _split_off_frozen(network, settings):
        frozen, learning = parts
        train = as_features(frozen, train, (features or folder) / "train.npy", name)
        validation = as_features(frozen, validation, (features or folder) / "validation.npy", name)

    settings = shrink_batch(settings, len(train))
    batches = Batches(train, settings, seed)
    learner = Learner(learning, settings, len(batches), seed)
    if is_exported(settings.weights) and learning is network:
        (tiles, _), labels = batches[0]
        sample = keras.ops.array(tiles, "float32"), keras.ops.array(labels[:, None], "float32")
        unfold_batch_norms(network, augment(*sample, settings.augment, learner.seeds)[0])
    state = [*learning.variables, learner.seeds.state, *learner.optimizer.variables]
    history = checkpoint.restore(latest, state) if latest.exists() else []
    if history:
        say(f"{name}: resuming after epoch {len(history)}")
    batches.start_epoch(len(history))

    def end_epoch(epoch: int, logs: dict[str, Any]) -> None:
        if not math.isfinite(logs["loss"]):
            raise ModelError("diverged", f"{name}'s loss is no longer a number. Try a lower rate: --set rate=X.")
        history.append({"epoch": epoch + 1} | {key: float(value) for key, value in logs.items()})
        if after_epoch:
            after_epoch(history)
        checkpoint.save(latest, state, history)
        batches.start_epoch(epoch + 1)

    progress = Progress()
    progress.step(name, len(batches) * (settings.epochs - len(history)), "steps")
    callbacks = [EpochLog(name, settings.epochs, progress), keras.callbacks.LambdaCallback(on_epoch_end=end_epoch)]
    if settings.schedule == "plateau":
        callbacks.append(keras.callbacks.LearningRateScheduler(lambda *_: plateau_rate(settings.rate, history)))
    with progress, mixed_precision(learning):
        learner.fit(
            batches,
            validation_data=Batches(validation, settings, None),
            initial_epoch=len(history),
            epochs=settings.epochs,
            callbacks=callbacks,
            shuffle=False,
            verbose=0,
        )
    checkpoint.save(finished, network.weights, history)
    for path in (latest, folder / "train.npy", folder / "validation.npy"):
        path.unlink(missing_ok=True)
    return history


def forward(network: keras.Model, inputs: AnyArray, name: str) -> Iterator[Floats]:
    """The network's outputs, a batch at a time."""
    size = min(len(inputs), _FORWARD_BATCH)
    with Progress() as progress:
        advance = progress.step(name, len(inputs))
        for start in range(0, len(inputs), size):
            batch = inputs[start : start + size].astype(np.float32)
            # A short last batch would be compiled anew.
            yield network.predict_on_batch(np.resize(batch, (size, *batch.shape[1:])))[: len(batch)]
            advance(len(batch))


def _split_off_frozen(network: keras.Model, settings: MemberSettings) -> tuple[keras.Model, keras.Model] | None:
    """The network up to `features` and from there on, if the first part would give the same answers each epoch."""
    if settings.augment != Augment() or "features" not in (layer.name for layer in network.layers):
        return None
    features = network.get_layer("features").output
    frozen = keras.Model(network.input, features)
    return None if frozen.trainable_weights else (frozen, keras.Model(features, network.output))


def as_features(frozen: keras.Model, examples: Examples, path: Path, name: str) -> Examples:
    """The examples, with what `frozen` makes of their inputs. It is computed once, and kept at `path`."""
    if not path.exists():
        say(f"{name}: computing the frozen features of {len(examples):,} tiles")
        DiskArray.write(path, forward(frozen, examples.inputs, name))
    return replace(examples, inputs=DiskArray(path))


class EpochLog(keras.callbacks.Callback):  # type: ignore[misc]
    """Prints a line for each epoch."""

    # Lets Keras queue the next step without waiting for this one's figures.
    async_safe = True

    def __init__(self, name: str, epochs: int, progress: Progress) -> None:
        super().__init__()
        self.name, self.epochs, self.progress = name, epochs, progress

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.started = time.monotonic()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.progress.advance()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        minutes, seconds = divmod(round((time.monotonic() - self.started) * (self.epochs - epoch - 1)), 60)
        self.progress.say(
            f"{self.name}: epoch {epoch + 1}/{self.epochs}, loss {logs['loss']:.3f}, validation loss "
            f"{logs['val_loss']:.3f} and accuracy {logs['val_accuracy']:.1%}, {minutes}:{seconds:02} left"
        )


def probabilities(network: keras.Model, inputs: AnyArray, name: str) -> Floats:
    return softmax(np.concatenate(list(forward(network, inputs, name))))


def with_baselines(
    predictions: Predictions, baselines: dict[str, keras.Model], tiles: AnyArray, stain: StainTarget | None
) -> Predictions:
    """Adds a predictor `baseline:NAME` for each network, run by Keras. `tiles` are its own, not yet normalised."""
    if not baselines:
        return predictions
    parts = []
    for batch in in_batches(tiles):
        seen = normalise(batch, stain) if stain else batch
        parts.append(np.stack([probabilities(network, seen, name) for name, network in baselines.items()], axis=1))
    for name, answers in zip(baselines, np.concatenate(parts).swapaxes(0, 1), strict=True):
        predictions = predictions.with_predictor(f"baseline:{name}", answers)
    return predictions


# Keeps freed memory in the process while a network trains on the CPU.
#
# By default glibc maps each large tensor afresh and unmaps it after the step, which takes about half of the time.

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
"""Options of `mallopt`, from malloc.h."""


def keep_freed_memory() -> None:
    """Call it before TensorFlow starts its threads: each would get an arena, which holds no more than 64 MB."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(option, value)
