"""Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019). A tile's partner is the one before it in the batch."""

from keras import ops

from histovote_train.augment.random_values import RandomValues
from histovote_train.networks.blocks import Tensor


def mixup(pixels: Tensor, targets: Tensor, share: float, random: RandomValues) -> tuple[Tensor, Tensor]:
    return _blend(pixels, targets, random.uniform(0, 0.5) * ops.cast(random.chance(share), "float32"))


def cutmix(pixels: Tensor, targets: Tensor, share: float, random: RandomValues) -> tuple[Tensor, Tensor]:
    side = pixels.shape[1]
    positions, reach = ops.linspace(0.0, 1.0, side), random.uniform(0.15, 0.45)
    rows = ops.abs(ops.reshape(positions, (1, side, 1, 1)) - random.uniform(0, 1)) < reach
    columns = ops.abs(ops.reshape(positions, (1, 1, side, 1)) - random.uniform(0, 1)) < reach
    return _blend(pixels, targets, ops.cast(rows & columns & random.chance(share), "float32"))


def _blend(pixels: Tensor, targets: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    area = ops.mean(weight, axis=(1, 2))
    return (
        pixels + weight * (ops.roll(pixels, 1, axis=0) - pixels),
        targets + area * (ops.roll(targets, 1, axis=0) - targets),
    )
