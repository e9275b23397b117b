"""Random changes to a batch of tiles. They are Keras operations, so they run on the device that trains."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import keras
import numpy as np
from keras import ops

from histovote_train.config import Augment
from histovote_train.networks.blocks import Tensor


@dataclass(frozen=True)
class RandomValues:
    """Random numbers, one set for each tile of a batch, shaped to broadcast over `[N,H,W,C]`."""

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


_LEAST_SIDE = 96
"""Every backbone takes this."""

_LEAST_CROP = 5 / 8
"""Of a tile's side. Such a crop always holds the tile's middle, where some sets put what they label."""


def crop(tiles: Tensor, wanted: int, random: RandomValues) -> Tensor:
    """A square at a random place, the same for the whole batch."""
    count, whole = tiles.shape[:2]
    side = max(wanted, _LEAST_SIDE, math.ceil(_LEAST_CROP * whole))
    if side >= whole:
        return tiles
    top, left = ops.unstack(ops.cast(random.uniform(0, whole - side + 0.999, 2)[0, 0, 0], "int32"))
    return ops.slice(tiles, [0, top, left, 0], [count, side, side, 3])


def flip(pixels: Tensor, random: RandomValues) -> Tensor:
    """One of the square's eight symmetries."""
    count, side = pixels.shape[:2]
    rows = ops.reshape(ops.arange(count * side, dtype="int32"), (count, side))
    for _ in range(2):
        order = ops.where(random.chance(0.5)[..., 0, 0], ops.flip(rows, 1), rows)
        upright = ops.take(ops.reshape(pixels, (count * side, side, 3)), order, axis=0)
        pixels = ops.transpose(upright, (0, 2, 1, 3))
    places = ops.arange(count, dtype="int32") + count * ops.cast(random.chance(0.5)[:, 0, 0, 0], "int32")
    return ops.take(ops.concatenate([upright, pixels]), places, axis=0)


def rescale(pixels: Tensor, random: RandomValues) -> Tensor:
    """Shows the tile at another magnification. At a lower one, its mirror images fill the wider field."""
    side = pixels.shape[1]
    positions = ops.arange(side, dtype="float32")
    step = random.factor(0.45, 4.4)[..., 0]

    def weights() -> Tensor:
        centres = (positions[:, None] - side / 2) * step + side * random.uniform(0.3, 0.7)[..., 0]
        mirrored = side - 0.5 - ops.abs(ops.mod(centres, 2 * side) - side)
        return ops.relu(1 - ops.abs(mirrored - positions) / ops.maximum(0.8 * step, 1))

    return resample(pixels, weights(), weights())


def resample(pixels: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """Each new row, and then each new column, is a weighted mean of the old ones. Weights are `[N,new,old]`."""
    count, side = pixels.shape[:2]
    for weights in (down, across):
        rows = ops.matmul(weights / ops.sum(weights, axis=-1, keepdims=True), ops.reshape(pixels, (count, side, -1)))
        pixels = ops.transpose(ops.reshape(rows, pixels.shape), (0, 2, 1, 3))
    return pixels


def warp(pixels: Tensor, random: RandomValues) -> Tensor:
    """Rotates, zooms and shifts, filling the corners with the tile's mirror image."""
    count, side = pixels.shape[:2]
    last = side - 1
    angle, step = random.uniform(0, 2 * math.pi), random.factor(0.72, 1.25)
    cos, sin = step * ops.cos(angle), step * ops.sin(angle)
    offsets = ops.arange(side, dtype="float32") - last / 2
    down, across = ops.reshape(offsets, (1, side, 1, 1)), ops.reshape(offsets, (1, 1, side, 1))

    def locate(offset: Tensor) -> tuple[Tensor, Tensor]:
        position = last - ops.abs(last - ops.abs(offset + last * random.uniform(0.4, 0.6)))
        whole = ops.clip(ops.floor(position), 0, last - 1)
        return ops.cast(whole, "int32"), position - whole

    row, row_part = locate(cos * down + sin * across)
    column, column_part = locate(cos * across - sin * down)
    corner = ((ops.reshape(ops.arange(count, dtype="int32"), (count, 1, 1, 1)) * side + row) * side + column)[..., 0]
    flat = ops.reshape(pixels, (-1, 3))

    def along_row(start: Tensor) -> Tensor:
        return ops.take(flat, start, axis=0) * (1 - column_part) + ops.take(flat, start + 1, axis=0) * column_part

    return along_row(corner) * (1 - row_part) + along_row(corner + side) * row_part


# Tiles at the edge of a section, or where it has torn, are part glass. Curated training tiles seldom are.

_GRID = 16
"""The outline of the tissue is drawn from this many random values along each side."""


def add_glass(pixels: Tensor, random: RandomValues) -> Tensor:
    """Replaces a part of each tile with glass: one side of a ragged edge, or gaps and tears throughout."""
    positions = ops.linspace(-1.0, 1.0, pixels.shape[1])
    distances = positions[:, None] - ops.linspace(-1.0, 1.0, _GRID)
    down, across = (ops.exp(-ops.square(distances / random.factor(0.08, 0.5)[..., 0])) for _ in range(2))
    ragged = ops.matmul(ops.matmul(down, random.normal((random.count, _GRID, _GRID))), ops.transpose(across, (0, 2, 1)))
    angle, edge = random.uniform(0, 6.283)[..., 0], random.uniform(0, 1)[..., 0]
    slope = ops.cos(angle) * positions[:, None] + ops.sin(angle) * positions
    height = _standardised(_standardised(ragged) + 8 * edge * edge * slope)
    # Up to 92% is glass beyond an edge, but only half between gaps: any more, and the tissue would look like fat.
    level = 1 - random.uniform(0, 1)[..., 0] * (1 + 1.5 * edge)
    glass = ops.clip((height - level) * random.factor(4, 25)[..., 0], 0, 1)[..., None]
    return pixels + glass * (random.uniform(0.88, 0.98) * random.uniform(0.99, 1.01, 3) - pixels)


def _standardised(values: Tensor) -> Tensor:
    return (values - ops.mean(values, axis=(1, 2), keepdims=True)) / ops.std(values, axis=(1, 2), keepdims=True)


# The colours of other labs. Stains add in optical density, so most changes are made there.

# Rows: the optical densities of typical haematoxylin, of typical eosin, and of what neither explains.
_TYPICAL = np.array([[0.60, 0.72, 0.35], [0.14, 0.88, 0.45]], np.float32)
_BASIS = np.vstack([_TYPICAL, np.cross(*_TYPICAL) / np.linalg.norm(np.cross(*_TYPICAL))])
_UNMIX = np.linalg.inv(_BASIS)
# The amount of each stain in the densest pixels of a normalised tile.
_TYPICAL_PEAKS = (1.9, 1.0)


def vary_stain(pixels: Tensor, random: RandomValues) -> Tensor:
    """Varies each stain's amount and hue, the section's density, and the scanner's tone curve and white point."""
    amounts = ops.reshape(random.factor(0.65, 1.5, 3), (-1, 3, 1))
    hues = ops.add(_BASIS, ops.reshape(random.uniform(-0.13, 0.13, 9), (-1, 3, 3)))
    density = _mix_channels(_density(pixels), ops.matmul(_UNMIX, amounts * hues))
    pixels = ops.exp(_power(ops.maximum(density, 1e-4), random.factor(0.8, 1.25)) * -random.factor(0.4, 1.25))

    saturation, contrast = random.factor(0.6, 1.5)[:, 0], random.factor(0.75, 1.4)
    white = (random.uniform(0.88, 1.06) * random.uniform(0.965, 1.035, 3))[:, 0]
    pixels = _mix_channels(pixels, (saturation * ops.eye(3) + (1 - saturation) / 3) * white)
    return pixels * contrast + _average(pixels) * (1 - contrast)


def thin(pixels: Tensor, random: RandomValues) -> Tensor:
    """Brings a dense tile down to a thin section's density, and stretches what contrast it has in shade and hue."""
    density = _density(pixels) + 1e-3
    strength = ops.mean(density, axis=-1, keepdims=True)
    mean, hue = _average(strength), density / strength
    mean_hue = _average(density) / mean
    hue = mean_hue + (hue - mean_hue) * random.factor(0.8, 2.2)
    # Fat and glass are pale already, and stretching them would turn noise into tissue.
    stretched = _power(strength / mean, 1 + random.uniform(0, 1) * ops.clip(2 * mean - 0.4, 0, 1))
    return ops.exp(-hue * stretched / _average(stretched) * ops.minimum(mean, random.uniform(0.25, 0.75)))


def restain(pixels: Tensor, random: RandomValues) -> Tensor:
    """Separates the tile's own two stains and redraws them, as a lab's stain normalisation would."""
    density = _density(pixels / random.uniform(0.92, 1))
    first, second = _own_stains(density[:, ::3, ::3])
    # Least squares with a ridge, which keeps a tile of one stain finite.
    overlap, length = _dot(first, second), 1.002
    determinant = length * length - overlap * overlap
    result = ops.zeros_like(density)
    for own, other, hue, peak in zip((first, second), (second, first), _TYPICAL, _TYPICAL_PEAKS, strict=True):
        amount = _dot(density, length * own - overlap * other) / determinant
        own_peak = _average(amount) + 2.3 * ops.std(amount, axis=(1, 2), keepdims=True)
        gain = ops.minimum(peak * random.factor(0.8, 1.4) / ops.maximum(own_peak, 0.05), 2.5)
        result += amount * gain * ops.add(hue, random.uniform(-0.12, 0.12, 3))
    return ops.exp(-result) * random.uniform(0.93, 1)


def _own_stains(density: Tensor) -> tuple[Tensor, Tensor]:
    """Unit vectors of a tile's bluest and reddest stained pixels."""
    strength = ops.mean(density, axis=-1, keepdims=True)
    stained = ops.clip(strength * 5 - 0.5, 1e-3, 1)
    stained = stained / _average(stained)
    blueness = density[..., :1] / (strength + 0.05)
    blueness = blueness - _average(stained * blueness)
    score = ops.clip(blueness / ops.sqrt(_average(stained * blueness * blueness) + 1e-8), -3, 3)
    blue, red = (_average(stained * ops.exp(lean * score) * (density + 1e-3)) for lean in (3, -3))
    return blue / ops.sqrt(_dot(blue, blue)), red / ops.sqrt(_dot(red, red))


def _mix_channels(values: Tensor, matrices: Tensor) -> Tensor:
    """Multiplies each tile's pixels by its own 3x3 matrix. On a CPU, that is faster than a step for each channel."""
    return ops.reshape(ops.matmul(ops.reshape(values, (values.shape[0], -1, 3)), matrices), values.shape)


def _density(pixels: Tensor) -> Tensor:
    return -ops.log(ops.clip(pixels, 1 / 255, 1))


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    """Several times as fast on a CPU as `ops.power`."""
    return ops.exp(ops.log(base) * exponent)


def _average(values: Tensor) -> Tensor:
    return ops.mean(values, axis=(1, 2), keepdims=True)


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return ops.sum(left * right, axis=-1, keepdims=True)


# What scanners do to a picture: focus, sharpening, noise and JPEG.

_BLOCK = 8
_STEPS = np.arange(_BLOCK)
_COSINES = (np.cos(np.outer(_STEPS, _STEPS + 0.5) * np.pi / _BLOCK) / 2).astype(np.float32)
_COSINES[0] /= np.sqrt(2)
_TO_YCC = np.array([[0.299, -0.169, 0.5], [0.587, -0.331, -0.419], [0.114, 0.5, -0.081]], np.float32)
# A smooth likeness of JPEG's tables at quality 50: coarser at high frequencies, and coarser for colour.
_FREQUENCY = _STEPS[:, None] + _STEPS
_QUANTA = np.stack([12 + 7 * _FREQUENCY, *[np.minimum(17 + 20 * _FREQUENCY, 120)] * 2], -1).astype(np.float32) / 255


def vary_focus(pixels: Tensor, random: RandomValues) -> Tensor:
    """Moves towards a Gaussian blur of the tile, or away from it, and adds a little noise."""
    offsets = ops.arange(pixels.shape[1], dtype="float32")
    spread = random.uniform(0.6, 1.5)[..., 0]
    kernel = ops.exp(-0.5 * ops.square((offsets[:, None] - offsets[None, :]) / spread))
    pixels = pixels + (pixels - resample(pixels, kernel, kernel)) * ops.maximum(random.uniform(-1.4, 1.4), -1)
    return pixels + random.normal((1, *pixels.shape[1:])) * random.factor(0.001, 0.02)


def compress(pixels: Tensor, random: RandomValues) -> Tensor:
    """Rounds the cosine coefficients of 8x8 blocks, as JPEG does at a quality of about 40 to 90."""
    count, side = pixels.shape[:2]
    extra = -side % _BLOCK
    blocks = (side + extra) // _BLOCK
    planes = ops.matmul(ops.pad(pixels, [(0, 0), (0, extra), (0, extra), (0, 0)], mode="symmetric"), _TO_YCC)
    planes = ops.reshape(planes, (count, blocks, _BLOCK, blocks, _BLOCK, 3))
    planes = ops.reshape(ops.transpose(planes, (0, 1, 3, 5, 2, 4)), (count, blocks * blocks, 3, _BLOCK**2))
    transform = np.kron(_COSINES, _COSINES)
    quanta = ops.multiply(random.factor(0.2, 1.25), _QUANTA.reshape(-1, 3).T)
    planes = ops.matmul(ops.round(ops.matmul(planes, transform.T) / quanta) * quanta, transform)
    planes = ops.transpose(ops.reshape(planes, (count, blocks, blocks, 3, _BLOCK, _BLOCK)), (0, 1, 4, 2, 5, 3))
    planes = ops.reshape(planes, (count, side + extra, side + extra, 3))[:, :side, :side]
    return ops.matmul(planes, np.linalg.inv(_TO_YCC))


# Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019). A tile's partner is the one before it in the batch.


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
