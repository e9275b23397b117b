"""Random changes to a batch of tiles. They are Keras operations, so they run on the device that trains."""

import keras
from keras import ops

from histovote_train.augment.colour import restain, thin, vary_stain
from histovote_train.augment.draws import Draws
from histovote_train.augment.geometry import flip, warp
from histovote_train.augment.mixing import cutmix, mixup
from histovote_train.augment.scanner import compress, vary_focus
from histovote_train.networks.blocks import Tensor
from histovote_train.settings import Augment


def augment(
    tiles: Tensor, targets: Tensor, settings: Augment, seeds: keras.random.SeedGenerator
) -> tuple[Tensor, Tensor]:
    """Changes tiles in 0..255 and, where it mixes tiles, their one-hot targets."""
    draws = Draws(tiles.shape[0], seeds)
    pixels = tiles / 255
    if settings.flips:
        pixels = flip(pixels, draws)
    for share, change in [
        (settings.warp, warp),
        (settings.restain, restain),
        (settings.stain, vary_stain),
        (settings.thin, thin),
        (settings.focus, vary_focus),
        (settings.jpeg, compress),
    ]:
        if share:
            pixels = ops.where(draws.chance(share), ops.clip(change(pixels, draws), 0, 1), pixels)
    for share, mix in [(settings.cutmix, cutmix), (settings.mixup, mixup)]:
        if share:
            pixels, targets = mix(pixels, targets, share, draws)
    return pixels * 255, targets
