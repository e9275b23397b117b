"""Random numbers, one set for each tile of a batch, shaped to broadcast over `[N,H,W,C]`."""

import math
from dataclasses import dataclass

import keras
from keras import ops

from histovote_train.networks.blocks import Tensor


@dataclass(frozen=True)
class RandomValues:
    count: int
    seeds: keras.random.SeedGenerator

    def uniform(self, low: float, high: float, channels: int = 1) -> Tensor:
        return keras.random.uniform((self.count, 1, 1, channels), low, high, dtype="float32", seed=self.seeds)

    def factor(self, low: float, high: float, channels: int = 1) -> Tensor:
        """Uniform in its logarithm, so that halving is as likely as doubling."""
        return ops.exp(self.uniform(math.log(low), math.log(high), channels))

    def chance(self, share: float) -> Tensor:
        return self.uniform(0, 1) < share

    def normal(self, shape: tuple[int, ...]) -> Tensor:
        return keras.random.normal(shape, dtype="float32", seed=self.seeds)
