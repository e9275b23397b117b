"""Wraps a network with what only training needs: augmentation, the loss and the optimizer."""

from typing import Any

import keras
from keras import ops

from histovote_train.augment import augment
from histovote_train.augment.geometry import crop
from histovote_train.augment.random_values import RandomValues
from histovote_train.config.settings import MemberSettings
from histovote_train.fitting.optimizer import make_optimizer
from histovote_train.networks.blocks import Tensor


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
