"""Stain normalisation beside public implementations: agreement, time per tile, and awkward tiles.

    pip install tiatoolbox torchstain staintools spams-bin
    python -m benchmarks.stain KATHER_FOLDER

Every implementation fits the same reference tile and runs on one thread. A peer that isn't installed is left out.
The peers have no limit on the gain, so ours is turned off for that table. A second table shows what the limit does.
"""

import argparse
import importlib.util
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from histovote.arrays import Pixels
from histovote.imaging.decode import read_image
from histovote.imaging.files import find_images
from histovote.imaging.resample import resize
from histovote.imaging.stain import StainMethod, fit_target, normalise
from histovote.imaging.stain.density import mix

Normaliser = Callable[[Pixels], Pixels]
METHODS: tuple[StainMethod, ...] = ("reinhard", "macenko", "vahadane")


def histovote(method: StainMethod, reference: Pixels) -> Normaliser:
    target = fit_target(method, reference[None], max_gain=None)
    return lambda tile: normalise(tile[None], target)[0]


def tiatoolbox(method: StainMethod, reference: Pixels) -> Normaliser:
    from tiatoolbox.tools.stainnorm import get_normalizer

    peer = get_normalizer(method)
    peer.fit(reference.copy())
    return lambda tile: peer.transform(tile.copy())


def staintools(method: StainMethod, reference: Pixels) -> Normaliser:
    from staintools import ReinhardColorNormalizer, StainNormalizer

    peer = ReinhardColorNormalizer() if method == "reinhard" else StainNormalizer(method)
    peer.fit(reference.copy())
    return lambda tile: peer.transform(tile.copy())


def torchstain(method: StainMethod, reference: Pixels) -> Normaliser | None:
    from torchstain.base.normalizers import MacenkoNormalizer, ReinhardNormalizer

    if method == "vahadane":
        return None
    if method == "reinhard":
        peer = ReinhardNormalizer(backend="numpy")
        peer.fit(reference)
        return lambda tile: peer.normalize(tile)
    peer = MacenkoNormalizer(backend="numpy")
    peer.fit(reference, Io=255)
    return lambda tile: peer.normalize(tile, Io=255, stains=False)[0]


def implementations(method: StainMethod, reference: Pixels) -> Iterator[tuple[str, Normaliser]]:
    for make in (histovote, tiatoolbox, staintools, torchstain):
        if importlib.util.find_spec(make.__name__) and (normaliser := make(method, reference)):
            yield make.__name__, normaliser


def run(normaliser: Normaliser, tiles: list[Pixels]) -> tuple[list[Pixels], float]:
    """The results, and the median processor time per tile in milliseconds."""
    results, times = [], []
    with threadpool_limits(1):
        for tile in tiles:
            start = time.process_time()
            results.append(normaliser(tile))
            times.append(time.process_time() - start)
    return results, 1000 * float(np.median(times))


def awkward_tiles(tile: Pixels) -> list[Pixels]:
    """White, black, one flat colour, 2 x 2 pixels, and eosin alone."""
    flat = [np.full_like(tile, colour) for colour in (255, 0, (200, 120, 180))]
    amounts = 2 - tile[..., 1].reshape(1, -1).astype(np.float32) / 128
    eosin = mix(np.array([[0.07, 0.99, 0.11]], np.float32), amounts).reshape(tile.shape)
    return [*flat, tile[:2, :2].copy(), eosin]


def count_unharmed(normaliser: Normaliser, tiles: list[Pixels]) -> int:
    unharmed = 0
    for tile in tiles:
        try:
            unharmed += int(np.abs(normaliser(tile).astype(int) - tile).max() <= 1)
        except Exception:  # Each peer fails in its own way.
            continue
    return unharmed


def change_in_fat(folder: Path, tissue: list[Pixels]) -> Iterator[str]:
    fat = np.stack([read_image(path).pixels for path in find_images(folder)[::5]])
    yield f"| Method | Mean change in {len(fat)} tiles of fat, in levels of 255 | With `max_gain=None` |"
    yield "| --- | --- | --- |"
    for method in METHODS:
        targets = fit_target(method, np.stack(tissue)), fit_target(method, np.stack(tissue), max_gain=None)
        limited, free = (np.abs(normalise(fat, target).astype(np.int16) - fat).mean() for target in targets)
        yield f"| {method} | {limited:.0f} | {free:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="Kather 2016 tiles; the first six classes are tissue, then fat")
    parser.add_argument("--tiles", type=int, default=30)
    options = parser.parse_args()
    warnings.simplefilter("ignore")

    paths = [path for folder in sorted(options.folder.iterdir())[:6] for path in find_images(folder)]
    reference, *tiles = (read_image(path).pixels for path in paths[:: len(paths) // (options.tiles + 1)])
    large = [resize(tile, 512, 512) for tile in tiles[::6]]
    awkward = awkward_tiles(reference)
    rows = ["| Method | Implementation | ms, 150 px | ms, 512 px | Difference, median / worst tile | Passed through |"]
    rows.append("| --- " * 6 + "|")
    for method in METHODS:
        ours: list[Pixels] = []
        for name, normaliser in implementations(method, reference):
            results, small_ms = run(normaliser, tiles)
            ours = ours or results
            gaps = np.abs(np.array(results, int) - ours).mean(axis=(1, 2, 3))
            gap = "" if results is ours else f"{np.median(gaps):.1f} / {gaps.max():.1f}"
            passed = f"{count_unharmed(normaliser, awkward)} of {len(awkward)}"
            large_ms = run(normaliser, large)[1]
            rows.append(f"| {method} | {name} | {small_ms:.2f} | {large_ms:.1f} | {gap} | {passed} |")
    print(*rows, "", *change_in_fat(sorted(options.folder.iterdir())[6], tiles), sep="\n")


if __name__ == "__main__":
    main()
