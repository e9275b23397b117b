"""Rounds a layer's weights to int8 so that its output changes least, and no CPU's sums saturate.

Each weight's error is made up by the weights that are still to be rounded, as far as their inputs are correlated
(GPTQ: Frantar et al., arXiv:2210.17323). Between channels that correlation is measured; between pixels it is assumed.

Without VNNI, x86 adds two neighbouring products of uint8 and int8 in 16 bits. A pair of weights whose sum is within
128 can't overflow that, so every CPU gives the same answer at full speed, at the cost of a fraction of a bit.
"""

import numpy as np

from histovote.runtime.graph_builder import Array

MAX_WEIGHT = 127
MAX_PAIR = 128

_NEIGHBOUR_CORRELATION = 0.8
_DAMPING = 0.01
_BLOCK = 64
"""Errors are passed to this many later channels in one product, since a transformer has thousands."""


def weight_steps(weights: Array) -> Array:
    """For each of the filters `[O,C,H,W]`, the finest step that holds every weight and every pair."""
    filters = weights.transpose(0, 2, 3, 1).reshape(len(weights), -1)
    steps: Array = np.abs(np.hstack([filters, filters[:, 1:] + filters[:, :-1]])).max(axis=1) / MAX_WEIGHT
    return steps


def round_filters(weights: Array, covariance: Array) -> Array:
    """`weights` are `[O,C,H,W]`, in steps. `covariance` is that of the input's channels, `[C,C]`."""
    filters, channels, height, width = weights.shape
    across_channels = _feedback(covariance)
    across_pixels = _feedback(np.kron(_correlation(height), _correlation(width)))
    # The runtime reads a filter pixel by pixel, and each pixel channel by channel.
    wanted = weights.transpose(2, 3, 1, 0).reshape(-1, channels, filters).copy()
    rounded = np.empty_like(wanted)
    errors = np.empty_like(wanted[0])
    last = np.zeros(filters)
    for pixel in range(len(wanted)):
        for channel in range(channels):
            start = channel - channel % _BLOCK
            if channel == start:
                from_earlier_blocks = across_channels[start : start + _BLOCK, :start] @ errors[:start]
            from_this_block = across_channels[channel, start:channel] @ errors[start:channel]
            value = wanted[pixel, channel] - from_earlier_blocks[channel - start] - from_this_block
            last = np.rint(value).clip(-MAX_PAIR - last, MAX_PAIR - last).clip(-MAX_WEIGHT, MAX_WEIGHT)
            rounded[pixel, channel], errors[channel] = last, value - last
        wanted[pixel + 1 :] -= across_pixels[pixel + 1 :, pixel, None, None] * (wanted[pixel] - rounded[pixel])
    return rounded.reshape(height, width, channels, filters).transpose(3, 2, 0, 1).astype(np.int8)


def _correlation(length: int) -> Array:
    return _NEIGHBOUR_CORRELATION ** np.abs(np.subtract.outer(np.arange(length), np.arange(length)))


def _feedback(covariance: Array) -> Array:
    """`[j,i]`: how much of weight i's error a later weight j takes on."""
    damped = covariance + np.eye(len(covariance)) * (_DAMPING * covariance.diagonal().mean() or 1)
    factor = np.linalg.cholesky(np.linalg.inv(damped))
    return factor / factor.diagonal()
