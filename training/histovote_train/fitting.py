"""The one training loop. It saves each epoch, so that a killed run carries on where it stopped."""

import ctypes
import json
import math
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.optimizers import schedules
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save_file

from histovote.arrays import Floats, Indices
from histovote.data.tile_store import AnyArray, DiskArray
from histovote.errors import ModelError
from histovote.files import replacing
from histovote.model.fusion import softmax
from histovote.progress import Progress
from histovote_train.augment import RandomValues, augment, crop
from histovote_train.config import Augment, MemberSettings
from histovote_train.networks.blocks import Tensor
from histovote_train.networks.classifier import ScalePixels
from histovote_train.networks.ecnet import Edges, Haematoxylin
from histovote_train.networks.weights import is_exported, unfold_batch_norms

History = list[dict[str, float]]
"""For each epoch: `epoch`, `loss`, `accuracy`, `val_loss` and `val_accuracy`."""


def save_checkpoint(path: Path, variables: Sequence[keras.Variable], history: History) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    values = {str(place): np.array(variable.numpy(), order="C") for place, variable in enumerate(variables)}
    with replacing(path) as part:
        save_file(values, part, {"history": json.dumps(history)})


def restore_checkpoint(path: Path, variables: Sequence[keras.Variable]) -> History:
    with safe_open(path, framework="numpy") as file:
        for place, variable in enumerate(variables):
            variable.assign(file.get_tensor(str(place)))
        history: History = json.loads(file.metadata()["history"])
    return history


@dataclass(frozen=True, eq=False)
class Examples:
    inputs: AnyArray
    labels: Indices
    """A class for each input, or one for each of its pixels."""
    groups: Indices | None = None

    def __len__(self) -> int:
        return len(self.labels)


class Batches(keras.utils.PyDataset):  # type: ignore[misc]
    """Equal batches, so that a step is compiled once. They follow from the seed and the epoch alone."""

    def __init__(self, examples: Examples, settings: MemberSettings, seed: int | None) -> None:
        """Without a seed, every example comes in order, and a few, evenly spread, come twice to fill the last batch."""
        super().__init__()
        self.examples, self.seed = examples, seed
        self.size = min(settings.batch_size, len(examples))
        self.steps = math.ceil(len(examples) / self.size)
        if seed is None:  # Fewer repeats, which would bias the validation figures.
            self.size = math.ceil(len(examples) / self.steps)
        self.shares = _shares(examples, settings.balance)
        self.start_epoch(0)

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: int) -> tuple[tuple[NDArray[Any], NDArray[np.int32]], NDArray[np.int32]]:
        chosen = self.order[step * self.size : (step + 1) * self.size]
        labels = self.examples.labels[chosen].astype(np.int32)
        return (self.examples.inputs[chosen], labels), labels

    def start_epoch(self, epoch: int) -> None:
        count = self.steps * self.size
        if self.seed is None:
            self.order = np.arange(count) * len(self.examples) // count
            return
        random = np.random.default_rng([self.seed, epoch])
        # Evenly spaced marks on shuffled shares: each example comes as near to its share as whole numbers allow.
        shuffled = random.permutation(len(self.examples))
        marks = (np.arange(count) + random.random()) / count
        places = np.searchsorted(np.cumsum(self.shares[shuffled])[:-1], marks, side="right")
        self.order = random.permutation(shuffled[places])


def _shares(examples: Examples, balance: str) -> NDArray[np.float64]:
    """How often each example is drawn. Within a class, a group weighs as the root of its size."""
    shares = np.ones(len(examples))
    if balance == "groups" and examples.groups is not None:
        cells = examples.labels * (examples.groups.max() + 1) + examples.groups
        _, cell, sizes = np.unique(cells, return_inverse=True, return_counts=True)
        shares /= np.sqrt(sizes[cell])
    if balance != "none":
        shares /= np.bincount(examples.labels, shares)[examples.labels]
    shares /= shares.sum()
    return shares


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
        return restore_checkpoint(finished, network.weights)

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
    history = restore_checkpoint(latest, state) if latest.exists() else []
    if history:
        say(f"{name}: resuming after epoch {len(history)}")
    batches.start_epoch(len(history))

    progress, started, first = Progress(), time.monotonic(), len(history)

    def end_epoch(epoch: int, logs: dict[str, Any]) -> None:
        if not math.isfinite(logs["loss"]):
            raise ModelError("diverged", f"{name}'s loss is no longer a number.", "settings", "Try a lower rate in {}.")
        history.append({"epoch": epoch + 1} | {key: float(value) for key, value in logs.items()})
        pace = (time.monotonic() - started) / (len(history) - first)
        minutes, seconds = divmod(round(pace * (settings.epochs - len(history))), 60)
        progress.say(
            f"{name}: epoch {epoch + 1}/{settings.epochs}, loss {logs['loss']:.3f}, validation loss "
            f"{logs['val_loss']:.3f} and accuracy {logs['val_accuracy']:.1%}, {minutes}:{seconds:02} left"
        )
        if after_epoch:
            after_epoch(history)
        save_checkpoint(latest, state, history)
        batches.start_epoch(epoch + 1)

    advance = progress.step(name, len(batches) * (settings.epochs - first), "steps")
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=end_epoch, on_train_batch_end=lambda *_, **__: advance(1))]
    callbacks[0].async_safe = True  # Lets Keras queue the next step without waiting for this one's figures.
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
    save_checkpoint(finished, network.weights, history)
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
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as part, part.open("wb") as file:
            for batch in forward(frozen, examples.inputs, name):
                np.save(file, batch)
    with path.open("rb") as stored:
        batches = (np.load(stored) for _ in iter(lambda: stored.peek(1), b""))
        return replace(examples, inputs=DiskArray.write(path.parent, batches))


def probabilities(network: keras.Model, inputs: AnyArray, name: str) -> Floats:
    return softmax(np.concatenate(list(forward(network, inputs, name))))


_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
"""Options of `mallopt`, from malloc.h."""


def keep_freed_memory() -> None:
    """By default glibc maps each large tensor afresh and unmaps it after the step, which takes about half of the time.

    Call this before TensorFlow starts its threads: each would get an arena, which holds no more than 64 MB.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(option, value)


class Learner(keras.Model):  # type: ignore[misc]
    """Takes inputs with their labels, and gives logits with the targets that they should match."""

    def __init__(self, network: keras.Model, settings: MemberSettings, steps: int, seed: int) -> None:
        super().__init__()
        self.network = network
        self.changes, self.smoothing = settings.augment, settings.label_smoothing
        self.seeds = keras.random.SeedGenerator(seed)
        self.crop = settings.crop if _takes_any_size(network) else 0
        if self.crop:
            network.input_spec = None
        self.built = True
        accuracy = keras.metrics.SparseCategoricalAccuracy(name="accuracy")
        self.compile(make_optimizer(settings, steps), metrics=[accuracy])
        self.optimizer.build(self.trainable_variables)

    def call(self, batch: tuple[Tensor, Tensor], training: bool = False) -> tuple[Tensor, Tensor]:
        classes = self.network.output_shape[-1]
        inputs, targets = ops.cast(batch[0], "float32"), ops.one_hot(batch[1], classes, dtype="float32")
        if training:
            if self.crop:
                inputs = crop(inputs, self.crop, RandomValues(1, self.seeds))
            inputs, targets = augment(inputs, targets, self.changes, self.seeds)
            targets = targets * (1 - self.smoothing) + self.smoothing / classes
        return ops.cast(self.network(inputs, training=training), "float32"), targets

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None, training: bool = True
    ) -> Tensor:
        logits, targets = y_pred
        return ops.mean(-ops.sum(targets * ops.log_softmax(logits), axis=-1))

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        return super().compute_metrics(x, y, y_pred[0], sample_weight)


def _takes_any_size(network: keras.Model) -> bool:
    """Whether it gives tiles one answer each, and would see a part of one at the scale of the whole."""
    fixed = (keras.layers.Resizing, keras.layers.Flatten)
    shapes = len(network.input_shape), len(network.output_shape)
    return shapes == (4, 2) and not any(isinstance(layer, fixed) for layer in network.layers)


_WARM_UP_SHARE = 0.08
_STEP_EPOCHS, _STEP_FACTOR = 10, 0.75
_PLATEAU_EPOCHS, _PLATEAU_FACTOR, _PLATEAU_FLOOR = 3, 0.3, 1e-6
_LEAST_BATCH = 8
"""Batch norm needs about this many."""


def shrink_batch(settings: MemberSettings, examples: int) -> MemberSettings:
    """The batch size and rate for so many examples. A few large steps would wreck pretrained features."""
    size = max(examples // settings.least_steps, _LEAST_BATCH)
    if settings.least_steps == 1 or size >= settings.batch_size:
        return settings
    return settings.model_copy(update={"batch_size": size, "rate": settings.rate * size / settings.batch_size})


def make_optimizer(settings: MemberSettings, steps: int) -> keras.optimizers.Optimizer:
    """`steps` is the length of an epoch. A rate follows from the step or the history, so a resumed run keeps it."""
    rate: float | schedules.LearningRateSchedule = settings.rate
    if settings.schedule == "cosine":
        warm_up = math.ceil(_WARM_UP_SHARE * steps * settings.epochs)
        rest = max(1, steps * settings.epochs - warm_up)
        rate = schedules.CosineDecay(settings.rate / 25, rest, warmup_target=settings.rate, warmup_steps=warm_up)
    elif settings.schedule == "steps":
        rate = schedules.ExponentialDecay(settings.rate, _STEP_EPOCHS * steps, _STEP_FACTOR, staircase=True)
    shared = {"weight_decay": settings.weight_decay, "use_ema": settings.average > 0, "ema_momentum": settings.average}
    if settings.optimizer == "sgd":
        optimizer = keras.optimizers.SGD(rate, momentum=0.9, **shared)
    else:
        optimizer = keras.optimizers.AdamW(rate, **shared)
    optimizer.exclude_from_weight_decay(var_names=["bias", "beta", "gamma"])
    return optimizer


def plateau_rate(rate: float, history: History) -> float:
    """The next epoch's rate: cut each time that the validation loss has stalled."""
    best, stalled = math.inf, 0
    for epoch in history:
        best, stalled = (epoch["val_loss"], 0) if epoch["val_loss"] < best else (best, stalled + 1)
        if stalled == _PLATEAU_EPOCHS:
            rate, stalled = max(rate * _PLATEAU_FACTOR, min(rate, _PLATEAU_FLOOR)), 0
    return rate


_ON_PIXELS = ScalePixels, Edges, Haematoxylin, keras.layers.Rescaling


@contextmanager
def mixed_precision(network: keras.Model) -> Iterator[None]:
    """Layers compute in bfloat16. Weights, the layers that take pixels and the logits stay float32."""
    inner = network.layers[1:-1] if _has_bfloat16_gpu() or _gains_on_cpu(network) else []
    chosen = [layer for layer in inner if not isinstance(layer, _ON_PIXELS)]
    for layer in chosen:
        layer.dtype_policy = "mixed_bfloat16"
    try:
        yield
    finally:
        for layer in chosen:
            layer.dtype_policy = "float32"


def _gains_on_cpu(network: keras.Model) -> bool:
    """With bfloat16 instructions, TensorFlow's plain convolutions are faster, and its depthwise ones slower."""
    kinds = {type(layer) for layer in network.layers}
    plain = keras.layers.Conv2D in kinds and not kinds & {keras.layers.DepthwiseConv2D, keras.layers.SeparableConv2D}
    cpu = Path("/proc/cpuinfo")
    return plain and keras.backend.backend() == "tensorflow" and cpu.exists() and "avx512_bf16" in cpu.read_text()


def _has_bfloat16_gpu() -> bool:
    """NVIDIA's cards have had bfloat16 since compute capability 8."""
    backend = keras.backend.backend()
    if backend == "jax":
        import jax

        return float(getattr(jax.devices()[0], "compute_capability", 0)) >= 8
    if backend == "torch":
        import torch

        return bool(torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0))
    import tensorflow as tf

    cards = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    return any(card.get("compute_capability", (0, 0)) >= (8, 0) for card in cards)
