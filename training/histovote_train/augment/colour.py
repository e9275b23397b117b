"""The colours of other labs. Stains add in optical density, so most changes are made there."""

import numpy as np
from keras import ops

from histovote_train.augment.random_values import RandomValues
from histovote_train.networks.blocks import Tensor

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
