"""A tile's texture in log-polar coordinates, where a turn, a flip and a zoom are all mere shifts.

It is sampled on circles round the centre, whose radii grow by a fixed ratio. They become ellipses to undo a stretch:
the augmenter behind LC25000 crops each turned image to a wide rectangle, and then resizes that to a square.
"""

from functools import cache

import numpy as np
from scipy import fft, sparse

from histovote.arrays import Floats, Indices, Pixels
from histovote.imaging.resample import resize

SIDE = 96
RATIO = 1.06
"""One step: between neighbouring circles' radii, of zoom and of stretch."""
MAX_ZOOM = 16
"""In steps: 2.5 times."""
MAX_STRETCH = 9
"""In steps: 1.7 times as tall."""

_SHARED = 21
"""How many circles two tiles are compared on."""
_RADII = _SHARED + MAX_ZOOM
_ANGLES = 64
_FLAT = 2.0
"""Grey levels. Fainter texture is sensor noise and JPEG blocks, which blank tiles share."""
_MIN_WAVES = 30
"""A texture made of fewer waves (stripes, a grid, one straight edge) is like too many others."""
_MIN_SPREAD = 0.22
"""Mean square, squared, over mean fourth power: about 0.33 where texture fills the circles. With less, a few samples
decide the correlation, as at the edge of a section on glass, and any two such edges match."""
_BANDS = 5
_HARMONICS = slice(2, 14)
DESCRIPTION = _BANDS * (_BANDS - 1) // 2 * (_HARMONICS.stop - _HARMONICS.start)


def thumbnails(tiles: Pixels) -> Pixels:
    """`[N,SIDE,SIDE]` of the green channel, which both stains absorb. Zero for a tile with no texture of its own."""
    small = np.stack([resize(tile[..., 1], SIDE, SIDE) for tile in tiles])
    grey = small.astype(np.float32)
    detail = _blur(grey, 1.2, 1.2) - _blur(grey, 4.5, 4.5)
    contrast = np.sqrt(_blur(detail**2, 7.5, 7.5))
    power = np.abs(fft.rfft2(detail / (contrast + _FLAT))).reshape(len(tiles), -1) ** 2
    waves = power.sum(axis=1) ** 2 / ((power**2).sum(axis=1) + 1e-9)
    small[(waves < _MIN_WAVES) | (contrast.mean(axis=(1, 2)) < _FLAT / 2)] = 0
    return small


def sample(small: Pixels, stretch: int) -> Floats:
    """`[N,radii,angles]` of thumbnails' texture, outermost circle first, taking them to be stretched by these steps."""
    columns = np.ascontiguousarray(small.reshape(len(small), SIDE * SIDE).T).astype(np.float32)
    polar = np.ascontiguousarray((_sampler(stretch) @ columns).T).reshape(-1, _RADII, _ANGLES)
    detail = polar - _blur(polar, 3.4, 2.0, wrap=True)
    # Evening out the contrast makes every part count, so that one shared dark feature is no match.
    texture = detail / (np.sqrt(_blur(detail**2, 5.0, 3.0, wrap=True)) + _FLAT)
    return np.asarray(texture - texture.mean(axis=2, keepdims=True))


def describe(polar: Floats, zooms: range) -> Floats:
    """`[N,zooms,D]` unit vectors that no turn or flip changes, of each tile as if zoomed in by these steps."""
    centres = np.add.outer(zooms, np.linspace(2, _SHARED - 3, _BANDS))
    weights = np.exp(-0.5 * (np.subtract.outer(centres, np.arange(_RADII)) / 1.7) ** 2)
    weights = np.where(weights > 0.01, weights, 0).astype(np.float32)
    bands = fft.rfft(weights @ polar[:, None])[..., _HARMONICS]
    bands /= np.sqrt(np.abs(bands)) + 1e-6
    # A turn adds one phase to all bands and a flip negates it: neither changes the real part of these products.
    inner, outer = np.triu_indices(_BANDS, 1)
    products = (bands[:, :, inner] * bands[:, :, outer].conj()).real.reshape(len(polar), len(zooms), -1)
    return np.asarray(products / (np.linalg.norm(products, axis=2, keepdims=True) + 1e-6), np.float32)


def correlate(first: Floats, second: Floats, zooms: Indices) -> Floats:
    """`[2,N]`: each pair's correlation at its best turn, unflipped and flipped, if `second` is `zooms` steps closer."""
    zooms = np.clip(zooms, -MAX_ZOOM, MAX_ZOOM)[:, None]
    pairs, shared = np.arange(len(first))[:, None], np.arange(_SHARED)
    left, right = first[pairs, shared + np.maximum(zooms, 0)], second[pairs, shared + np.maximum(-zooms, 0)]
    powers = np.stack([left, right]) ** 2
    energies = powers.sum(axis=(2, 3))
    spread = energies**2 / ((powers**2).sum(axis=(2, 3)) * _SHARED * _ANGLES + 1e-6)
    norms = np.where(spread.min(axis=0) >= _MIN_SPREAD, np.sqrt(energies.prod(axis=0)), np.inf)
    ours, theirs = fft.rfft(left), fft.rfft(right)
    products = np.stack([(ours * theirs.conj()).sum(axis=1), (ours * theirs).sum(axis=1)])
    finer = 4
    return np.asarray(fft.irfft(products, finer * _ANGLES).max(axis=2) * finer / norms, np.float32)


def _blur(images: Floats, down: float, across: float, wrap: bool = False) -> Floats:
    return np.asarray(_kernel(images.shape[1], down, False) @ images @ _kernel(images.shape[2], across, wrap).T.copy())


@cache
def _kernel(size: int, sigma: float, wrap: bool) -> Floats:
    apart = np.abs(np.subtract.outer(np.arange(size), np.arange(size)))
    kernel = np.exp(-0.5 * ((np.minimum(apart, size - apart) if wrap else apart) / sigma) ** 2)
    # Zeroing the tails keeps denormal numbers, which are slow, out of the products.
    kernel[kernel < 1e-6] = 0
    return np.asarray(kernel / kernel.sum(axis=1, keepdims=True), np.float32)


@cache
def _sampler(stretch: int) -> sparse.csr_array:
    """`[radii * angles, SIDE²]`: each point is a Gaussian average whose width follows its circle's radius."""
    radii = np.repeat((SIDE / 2 - 3) / RATIO ** np.arange(_RADII), _ANGLES)
    angles = np.tile(np.arange(_ANGLES) * 2 * np.pi / _ANGLES, _RADII)

    def taps(reach: Floats, wave: np.ufunc) -> tuple[Indices, Floats]:
        centres = (SIDE - 1) / 2 + reach * wave(angles)
        places = np.clip(np.rint(centres)[:, None] + np.arange(-6, 7), 0, SIDE - 1).astype(np.intp)
        return places, np.exp(-0.5 * ((places - centres[:, None]) / np.maximum(0.5, reach * 0.055)[:, None]) ** 2)

    (rows, down), (cols, across) = taps(radii, np.sin), taps(radii / RATIO**stretch, np.cos)
    weights = down[:, :, None] * across[:, None]
    weights[weights < 0.03] = 0
    weights /= weights.sum(axis=(1, 2), keepdims=True)
    points, row, col = np.nonzero(weights)
    places = rows[points, row] * SIDE + cols[points, col]
    values = weights[points, row, col].astype(np.float32)
    return sparse.csr_array((values, (points, places)), shape=(len(radii), SIDE * SIDE))
