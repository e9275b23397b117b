"""Tiles at the edge of a section, or where it has torn, are part glass. Curated training tiles seldom are."""

from keras import ops

from histovote_train.augment.random_values import RandomValues
from histovote_train.networks.blocks import Tensor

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
