"""Wraps a network with what only training needs: augmentation, the loss, the optimizer and mixed precision."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
from keras import ops
from keras.optimizers import schedules

from histovote_train.augment import RandomValues, augment, crop
from histovote_train.config.settings import MemberSettings
from histovote_train.fitting.checkpoint import History
from histovote_train.networks.blocks import Tensor
from histovote_train.networks.classifier import ScalePixels
from histovote_train.networks.nuclei import Edges, Haematoxylin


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
        self.compile(
            make_optimizer(settings, steps), metrics=[keras.metrics.SparseCategoricalAccuracy(name="accuracy")]
        )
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
