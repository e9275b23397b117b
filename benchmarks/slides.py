"""Whole slides: speed and memory on a large one, memory over many, exactness on a mosaic, and finding fat.

    python -m benchmarks.slides KATHER_FOLDER [--model REF] [--registry DIR] [--only large|many|mosaic|fat]

The slides are Aperio files made of Kather 2016 tiles. Memory is measured in fresh processes.
"""

import argparse
import csv
import io
import itertools
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import openslide
import psutil
import tifffile
from PIL import Image

import histovote
from benchmarks.measure import processor
from histovote.arrays import Pixels
from histovote.imaging.decode import read_image
from histovote.imaging.files import find_images
from histovote.imaging.resample import resize
from histovote.imaging.windows import field_side
from histovote.model.model import Model
from histovote.names import DEFAULT_MODEL
from histovote.slides import scan_slides

SIDE = 50_000
PIECE = 256
KATHER_SIDE, KATHER_MPP = 150, 0.495


def sample(folder: Path, pattern: str, count: int) -> Pixels:
    # The tissue thresholds were chosen on each folder's even files, so these are the odd ones.
    paths = [path for part in sorted(folder.glob(pattern)) for path in find_images(part)[1::2]]
    chosen = np.random.default_rng(0).choice(len(paths), count, replace=count > len(paths))
    return np.stack([read_image(paths[index]).pixels for index in chosen])


def join(tiles: Pixels, cols: int) -> Pixels:
    return np.vstack([np.hstack(list(row)) for row in tiles.reshape(-1, cols, *tiles.shape[1:])])


def aperio(mpp: float) -> dict[str, Any]:
    return {"tile": (PIECE, PIECE), "description": f"Aperio Image Library\nsynthetic|MPP = {mpp}", "metadata": None}


def write_small(path: Path, pixels: Pixels, mpp: float, compression: str, levels: tuple[int, ...] = (4, 16)) -> Path:
    with tifffile.TiffWriter(path) as tiff:
        for times in (1, *levels):
            tiff.write(np.asarray(Image.fromarray(pixels).reduce(times)), compression=compression, **aperio(mpp))
    return path


def write_large(path: Path, kather: Path, mpp: float) -> Path:
    """Glass with a square of about 10,000 tiles of tissue. A pattern repeats, so that few pieces need encoding."""
    period = 16 * PIECE
    count = round(period * mpp / KATHER_MPP / KATHER_SIDE)
    pattern = Image.fromarray(resize(join(sample(kather, "0[1-7]*", count**2), count), period, period))
    glass = Image.fromarray(resize(sample(kather, "08*", 1)[0], PIECE, PIECE))
    start, length = 2 * period, round(100 * KATHER_SIDE * KATHER_MPP / mpp)

    def pieces(times: int) -> Iterator[bytes]:
        reduced, encoded = pattern.reduce(times), {}
        blank = Image.fromarray(np.tile(glass.reduce(times), (times, times, 1)))
        for top, left in np.ndindex(*[-(-SIDE // times // PIECE)] * 2):
            corner = np.array([left, top]) * PIECE - start // times
            part = tuple(np.clip(length // times - corner, 0, PIECE) * (corner >= 0).all())
            key = (*(corner % reduced.width), *part) if all(part) else None
            if key not in encoded:
                piece, file = blank.copy(), io.BytesIO()
                if key:
                    piece.paste(reduced.crop((key[0], key[1], key[0] + part[0], key[1] + part[1])))
                piece.save(file, "JPEG", quality=70)
                encoded[key] = file.getvalue()
            yield encoded[key]

    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for times in (1, 4, 16):
            layout = {"shape": (SIDE // times, SIDE // times, 3), "dtype": np.uint8, "photometric": "ycbcr"}
            tiff.write(pieces(times), compression="jpeg", subsampling=(2, 2), **layout, **aperio(mpp))
    return path


def fresh(function: Callable[..., None], *arguments: Any) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(function, *arguments).result()


def time_large(path: Path, options: argparse.Namespace) -> None:
    """The bare engine and the whole scan take turns, so that a drift in the machine's speed touches both."""
    model = histovote.load(options.model, options.registry, "cpu")
    side = model.card.tile_size
    tiles = np.stack([resize(tile, side, side) for tile in sample(options.kather, "0[1-7]*", 256)])
    model.engine.run(tiles)

    def bare() -> int:
        return sum(len(model.engine.run(tiles, outputs=("probabilities",))[0]["probabilities"]) for _ in range(10))

    def whole() -> int:
        (result,) = scan_slides(path, path.parent / "large", model=model, force=True)
        assert result.summary, result.error
        return result.summary.tiles

    rates: dict[str, list[tuple[float, float]]] = {"bare": [], "whole": []}
    for work in [bare, whole] * options.repeats + [bare]:
        began, spent = time.perf_counter(), time.process_time()
        count = work()
        rates[work.__name__].append((count / (time.perf_counter() - began), (time.process_time() - spent) / count))
        if work is whole:
            scanned = count
    (engine, engine_cpu), (slide, slide_cpu) = (
        map(statistics.median, zip(*each, strict=True)) for each in rates.values()
    )
    print(
        f"{path.stem}: {scanned:,} tiles, {slide:.0f} tiles/s, bare engine {engine:.0f} ({slide / engine:.0%}); "
        f"{slide_cpu * 1e3:.2f} and {engine_cpu * 1e3:.2f} ms of CPU a tile ({engine_cpu / slide_cpu:.0%}); "
        f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB"
    )


def large(work: Path, options: argparse.Namespace) -> None:
    for mpp in (0.5, 0.25):
        path = work / f"{SIDE} px at {mpp} mpp.svs"
        # A child inherits its parent's peak of memory, so this process must stay small.
        fresh(write_large, path, options.kather, mpp)
        fresh(time_large, path, options)


def watch_many(folder: Path, options: argparse.Namespace) -> None:
    sizes: list[float] = []
    began = time.perf_counter()
    scan_slides(
        folder,
        folder.parent / "many",
        model=options.model,
        registry=options.registry,
        device="cpu",
        report=lambda _: sizes.append(psutil.Process().memory_info().rss / 2**20),
    )
    tens = ", ".join(f"{statistics.median(sizes[first : first + 10]):.0f}" for first in range(0, len(sizes), 10))
    print(f"{len(sizes)} small slides in {time.perf_counter() - began:.1f} s: median MB over each ten: {tens}")


def many(work: Path, options: argparse.Namespace) -> None:
    (work / "small").mkdir()
    tiles, rng = sample(options.kather, "0*", 400), np.random.default_rng(0)
    for number in range(50):
        rows, cols = rng.integers(8, 13, 2)
        write_small(work / f"small/{number:02}.svs", join(rng.permutation(tiles)[: rows * cols], cols), 0.5, "jpeg")
    fresh(watch_many, work / "small", options)


def scan_rows(model: Model, path: Path) -> dict[tuple[int, int], dict[str, str]]:
    scan_slides(path, path.parent / "rows", model=model)
    with (path.parent / f"rows/{path.stem}.tiles.csv").open(encoding="utf-8") as file:
        return {(int(row["minx"]), int(row["miny"])): row for row in csv.DictReader(file)}


def mosaic(work: Path, options: argparse.Namespace) -> None:
    """Each row of the slide's CSV against `predict` on the same box of level 0, as OpenSlide reads it."""
    model, tiles = histovote.load(options.model, options.registry, "cpu"), sample(options.kather, "0[1-7]*", 400)
    for mpp, compression in itertools.product((0.5, 0.25), ("zlib", "jpeg")):
        side = field_side(KATHER_SIDE, KATHER_MPP, mpp)
        pixels = join(np.stack([resize(tile, side, side) for tile in tiles]), 20)
        path = write_small(work / f"mosaic at {mpp} mpp, {compression}.svs", pixels, mpp, compression)
        rows = scan_rows(model, path)
        corners = [corner for corner in itertools.product(range(0, 20 * side, side), repeat=2) if corner in rows]
        with openslide.OpenSlide(path) as slide:
            own = model.predict((slide.read_region(corner, 0, (side, side)) for corner in corners), mpp=mpp)
        pairs = [(rows[corner], result) for corner, result in zip(corners, own, strict=True)]
        same = sum(row["label"] == (result.label or "") for row, result in pairs)
        gaps = [
            max(abs(float(row[f"prob_{name}"]) - share) for name, share in result.probabilities.items())
            for row, result in pairs
            if result.probabilities
        ]
        print(
            f"{path.stem}: {len(corners)} of {len(tiles)} tiles in place, in {len(rows)} rows; {same} labels the same; "
            f"probabilities differ by {np.median(gaps):.6f} (median), {max(gaps):.6f} (most)"
        )


def fat(work: Path, options: argparse.Namespace) -> None:
    model, is_fat = histovote.load(options.model, options.registry, "cpu"), np.zeros((24, 32), bool)
    is_fat[4:20, 4:20] = True
    tiles = sample(options.kather, "08*", is_fat.size)
    tiles[is_fat.ravel()] = sample(options.kather, "07*", is_fat.sum())
    kept = np.zeros_like(is_fat)
    for x, y in scan_rows(model, write_small(work / "fat.svs", join(tiles, 32), KATHER_MPP, "jpeg")):
        kept[y // KATHER_SIDE, x // KATHER_SIDE] = True
    print(f"fat on glass: {kept[is_fat].sum()} of {is_fat.sum()} adipose tiles scanned, ", end="")
    print(f"and {kept[~is_fat].sum()} of {(~is_fat).sum()} empty ones")


def main() -> None:
    parts = {part.__name__: part for part in (large, many, mosaic, fat)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kather", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--registry", type=Path)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(processor())
    with tempfile.TemporaryDirectory() as work:
        for name in [options.only] if options.only else parts:
            parts[name](Path(work), options)


if __name__ == "__main__":
    main()
