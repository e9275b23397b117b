"""Batch normalisation that trains in one TensorFlow operation. Keras's own takes a dozen passes over each map."""

from typing import Any

import keras

# Keras's own 0.99 leaves the statistics of ImageNet in place for most of a short run.
MOMENTUM = 0.9


class BatchNorm(keras.layers.BatchNormalization):  # type: ignore[misc]
    def call(self, inputs: Any, training: bool | None = None) -> Any:
        if not (training and self.trainable and keras.backend.backend() == "tensorflow"):
            return super().call(inputs, training=training)
        import tensorflow as tf

        outputs, *statistics = tf.compat.v1.nn.fused_batch_norm(inputs, self.gamma, self.beta, epsilon=self.epsilon)
        for moving, current in zip((self.moving_mean, self.moving_variance), statistics, strict=True):
            moving.assign(self.momentum * moving + (1 - self.momentum) * current)
        return outputs
