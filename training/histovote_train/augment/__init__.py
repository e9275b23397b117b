"""Random changes to a batch of tiles. They are Keras operations, so they run on the device that trains."""

import math
from collections.abc import Callable
from dataclasses import replace

import keras
from keras import ops

from histovote_train.augment.colour import restain, thin, vary_stain
from histovote_train.augment.geometry import flip, rescale, warp
from histovote_train.augment.glass import add_glass
from histovote_train.augment.mixing import cutmix, mixup
from histovote_train.augment.random_values import RandomValues
from histovote_train.augment.scanner import compress, vary_focus
from histovote_train.config.settings import Augment
from histovote_train.networks.blocks import Tensor


def augment(
    tiles: Tensor, targets: Tensor, settings: Augment, seeds: keras.random.SeedGenerator
) -> tuple[Tensor, Tensor]:
    """Changes tiles in 0..255 and, where it mixes tiles, their one-hot targets."""
    random = RandomValues(tiles.shape[0], seeds)
    pixels = tiles / 255
    if settings.flips:
        pixels = flip(pixels, random)
    for share, change in [
        (settings.scale, rescale),
        (settings.glass, add_glass),
        (settings.warp, warp),
        (settings.restain, restain),
        (settings.stain, vary_stain),
        (settings.thin, thin),
        (settings.focus, vary_focus),
        (settings.jpeg, compress),
    ]:
        if share:
            pixels = _change_some(pixels, change, share, random)
    for share, mix in [(settings.cutmix, cutmix), (settings.mixup, mixup)]:
        if share:
            pixels, targets = mix(pixels, targets, share, random)
    return pixels * 255, targets


def _change_some(
    pixels: Tensor, change: Callable[[Tensor, RandomValues], Tensor], share: float, random: RandomValues
) -> Tensor:
    """Works on only as many tiles as the share needs. Their number is fixed, so that a step is compiled once."""
    some = replace(random, count=math.ceil(share * random.count))
    order = ops.argsort(random.uniform(0, 1)[:, 0, 0, 0])
    changed = ops.clip(change(ops.take(pixels, order[: some.count], axis=0), some), 0, 1)
    rank = ops.argsort(order)
    kept = ops.cast(rank, "float32") + random.uniform(0, 1)[:, 0, 0, 0] < share * random.count
    places = ops.where(kept, random.count + rank, ops.arange(random.count, dtype=rank.dtype))
    return ops.take(ops.concatenate([pixels, changed]), places, axis=0)
