"""What scanners do to a picture: focus, sharpening, noise and JPEG."""

import numpy as np
from keras import ops

from histovote_train.augment.geometry import resample
from histovote_train.augment.random_values import RandomValues
from histovote_train.networks.blocks import Tensor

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
