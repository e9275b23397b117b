"""The leak guard: finds tiles that are copies of each other, though turned, flipped, zoomed or saved again as JPEG.

Texture is compared in log-polar coordinates, where a turn, a flip and a zoom are all mere shifts.
It is sampled on circles round the centre, whose radii grow by a fixed ratio. They become ellipses to undo a stretch:
the augmenter behind LC25000 crops each turned image to a wide rectangle, and then resizes that to a square.

Exact copies share a hash. For the others, a forest of random-projection trees proposes each tile's nearest neighbours
in N log N time, and a correlation of the two textures decides.
"""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft, sparse

from histovote.arrays import Floats, Indices, Pixels
from histovote.data.grouping import components
from histovote.data.tile_store import DiskArray, Keys
from histovote.imaging.resample import resize
from histovote.runtime.threads import parallel_map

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


_SAME = 0.88
"""The correlation above which two textures are one."""
_CLOSE = 0.55
"""A pair whose first, coarse correlation is lower gets no finer search."""
_PROPOSE = 0.65
"""The least cosine between two descriptions that is worth a correlation."""

# Each tile is described in several views: for every third step of stretch, these steps of zoom.
_ZOOMS = {stretch: range(0, MAX_ZOOM + 1 - 5 * stretch // 3, 3) for stretch in range(0, MAX_STRETCH + 1, 3)}
_VIEWS = np.array([(stretch, zoom) for stretch, zooms in _ZOOMS.items() for zoom in zooms])
_PROPOSALS = 12
_MISSES = 3
_TREES = 8
_LEAF = 1024
_STEP = 64


def link_copies(batches: Iterable[Pixels]) -> tuple[Keys, Indices]:
    """Each tile's exact key and the number of its set of copies, in one pass over the tiles."""
    keys: list[Keys] = []

    def reduced() -> Iterator[Pixels]:
        for batch in batches:
            keys.append(exact_keys(batch))
            yield from parallel_map(thumbnails, _chunks(batch, _STEP // 2))

    stored = DiskArray.write(None, reduced())
    _, firsts, owners = np.unique(np.concatenate(keys), return_index=True, return_inverse=True)
    return np.concatenate(keys), _merge(stored.view(firsts))[owners]


def exact_keys(tiles: Pixels) -> Keys:
    """A hash of each tile that flips and quarter turns don't change."""
    return np.array(parallel_map(_exact_key, np.ascontiguousarray(tiles)), np.uint64)


def _exact_key(tile: Pixels) -> int:
    """Hashes the one of the eight orientations whose top row sorts first, trying all that tie."""
    whole = tile.view("V3")[..., 0]  # Whole pixels are copied faster than their channels.
    turns = [side[::down, ::across] for side in (whole, whole.T) for down in (1, -1) for across in (1, -1)]
    tops = [turn[0].tobytes() for turn in turns]
    least = min(tops)
    pixels = min(np.ascontiguousarray(turn).tobytes() for turn, top in zip(turns, tops, strict=True) if top == least)
    return int.from_bytes(hashlib.sha256(pixels).digest()[:8])


def _merge(small: DiskArray) -> Indices:
    """In each round every set tries its best proposal, until it has failed a few times. That bounds the work."""
    pairs = _propose(small)
    sets, misses = np.arange(len(small)), np.zeros(len(small), np.intp)
    while len(pairs := pairs[sets[pairs[:, 0]] != sets[pairs[:, 1]]]):
        asking, best = np.unique(sets[pairs[:, :2]], return_index=True)
        trying = misses[asking] < _MISSES
        if not trying.any():
            break
        misses[asking] += 1
        tried = np.unique(best[trying] // 2)
        # Batches of like stretches are sampled together.
        batches = _chunks(pairs[tried[np.lexsort(pairs[tried, 2:4].T)]], _STEP)
        links = sets[np.concatenate(parallel_map(lambda batch: _confirm(small, batch), batches))[:, :2]]
        merged = components(links[:, 0], links[:, 1], len(misses))
        misses = np.where(np.bincount(merged) > 1, 0, np.bincount(merged, misses))
        sets, pairs = merged[sets], np.delete(pairs, tried, axis=0)
    return sets


def _propose(small: DiskArray) -> Indices:
    """`[n,5]`, best first: two tiles that may be copies, each one's stretch, and how much closer the second is."""
    vectors = np.empty((len(small), len(_VIEWS), DESCRIPTION), np.int8)

    def describe_rows(rows: Indices) -> None:
        batch = small[rows]
        views = [describe(sample(batch, stretch), zooms) for stretch, zooms in _ZOOMS.items()]
        vectors[rows] = np.rint(np.concatenate(views, axis=1) * 127)

    parallel_map(describe_rows, _chunks(np.arange(len(small)), _STEP))
    flat = vectors.reshape(-1, DESCRIPTION)
    points = np.flatnonzero(flat.any(axis=1))

    def search(tree: int) -> Indices:
        leaves = _leaves(flat, points, np.random.default_rng(tree))
        return _best_of_each(np.concatenate([_nearest(flat, leaf) for leaf in leaves]))

    found = np.concatenate(parallel_map(search, range(_TREES if len(points) > _LEAF else 1)))
    tiles, views = np.divmod(_best_of_each(found)[:, :2], len(_VIEWS))
    stretches, zooms = np.moveaxis(_VIEWS[views], 2, 0)
    return np.column_stack([tiles, stretches, zooms[:, 0] - zooms[:, 1]])


def _best_of_each(found: Indices) -> Indices:
    """Of rows from `_nearest`: each pair of tiles once, best first, and only if it is among a tile's best few."""
    found = found[np.argsort(-found[:, 2], kind="stable")]
    tiles = found[:, :2] // len(_VIEWS)
    once = np.sort(np.unique(tiles[:, 0] << 32 | tiles[:, 1], return_index=True)[1])
    ends = tiles[once].ravel()
    order = np.argsort(ends, kind="stable")
    ranks = np.arange(len(ends)) - ends[order].searchsorted(ends[order])
    return np.asarray(found[once[np.unique(order[ranks < _PROPOSALS] // 2)]])


def _leaves(vectors: NDArray[np.int8], points: Indices, random: np.random.Generator) -> Iterator[Indices]:
    if len(points) <= _LEAF:
        yield points
        return
    direction = random.standard_normal(vectors.shape[1], np.float32)
    heights = np.concatenate([vectors[chunk] @ direction for chunk in _chunks(points, 4096)])
    for half in np.array_split(points[np.argpartition(heights, len(points) // 2)], 2):
        yield from _leaves(vectors, half, random)


def _nearest(vectors: NDArray[np.int8], leaf: Indices) -> Indices:
    """`[n,3]`: pairs of points and their product. Each point has two, or a set of copies would fall into pairs."""
    tiles = leaf // len(_VIEWS)
    near: Floats = vectors[leaf].astype(np.float32)
    products = near @ near.T
    products[tiles[:, None] == tiles] = 0
    found, ours = [np.empty((0, 3), np.intp)], np.arange(len(leaf))
    for _ in range(min(2, len(leaf))):
        theirs = products[ours].argmax(axis=1)
        close = products[ours, theirs] > _PROPOSE * 127**2
        ours, theirs = ours[close], theirs[close]
        found.append(
            np.column_stack([*np.sort([leaf[ours], leaf[theirs]], axis=0), products[ours, theirs].astype(int)])
        )
        products[ours, theirs] = 0
    return np.concatenate(found)


def _confirm(small: DiskArray, pairs: Indices) -> Indices:
    """The pairs that are copies."""
    close = pairs[_best_correlation(small, pairs, (0,)) > _CLOSE]
    same = close[_best_correlation(small, close, (-1, 0, 1)) > _SAME]
    # Drawn shapes match their own mirror image, and each other. Tissue does neither.
    own = sample(small[same[:, 0]], 0)
    return np.asarray(same[correlate(own, own, np.zeros(len(own), np.intp))[1] < _SAME])


def _best_correlation(small: DiskArray, pairs: Indices, offsets: tuple[int, ...]) -> Floats:
    """Each pair's best correlation, over these changes to its two stretches and its zoom."""
    firsts, seconds = (
        [_sample(small[pairs[:, side]], pairs[:, 2 + side] + offset) for offset in offsets] for side in (0, 1)
    )
    tries = itertools.product(firsts, seconds, offsets)
    return np.asarray(np.max([correlate(a, b, pairs[:, 4] + offset) for a, b, offset in tries], axis=(0, 1)))


def _sample(batch: Pixels, stretches: Indices) -> Floats:
    stretches = np.clip(stretches, 0, MAX_STRETCH)
    order = np.argsort(stretches, kind="stable")
    parts = [sample(batch[stretches == stretch], stretch) for stretch in sorted({0, *stretches.tolist()})]
    return np.asarray(np.concatenate(parts)[np.argsort(order)])


def _chunks(rows: NDArray[Any], size: int) -> list[NDArray[Any]]:
    return np.array_split(rows, range(size, len(rows), size))
