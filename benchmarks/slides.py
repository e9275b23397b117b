"""Whole slides: speed by format and beside WSInfer, memory, exactness on a mosaic, fat, and faded slides.

    python -m benchmarks.slides KATHER_FOLDER [--only PART...] [--model REF] [--registry DIR] [--wsinfer PYTHON]

The slides are made of Kather 2016 tiles. Memory is measured in fresh processes. PYTHON is that of an environment with
    pip install wsinfer==0.6.1 'zarr<3' 'torch<2.9' torchvision 'tifffile<2025.5' openslide-bin openslide-python
"""

import argparse
import csv
import io
import itertools
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import openslide
import psutil
import tifffile
from PIL import Image

import histovote
from benchmarks.measure import processor, table
from histovote.arrays import Pixels
from histovote.imaging.decode import read_image
from histovote.imaging.files import find_images
from histovote.imaging.resample import resize
from histovote.imaging.windows import field_side
from histovote.model.model import Model
from histovote.names import DEFAULT_MODEL
from histovote.registry import Registry
from histovote.slides import scan_slides

PIECE = 256
KATHER_SIDE, KATHER_MPP = 150, 0.495
KINDS = {
    "svs": (".svs", "jpeg", 0.5),
    "svs-40x": (".svs", "jpeg", 0.25),
    "svs-resampled": (".svs", "jpeg", 0.44),
    "scn": (".scn", "jpeg", 0.5),
    "scn-40x": (".scn", "jpeg", 0.25),
    "svs-jpeg2000": (".svs", tifffile.COMPRESSION.APERIO_JP2000_RGB, 0.5),
}
"""Each kind's suffix, compression and mpp. The last three are read with OpenSlide."""

LEICA = """<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
<collection sizeX="{0}" sizeY="{0}"><image><pixels>{1}</pixels><view sizeX="{0}" sizeY="{0}" offsetX="1" offsetY="1"/>
<scanSettings><illuminationSettings><numericalAperture>0.4</numericalAperture>
<illuminationSource>brightfield</illuminationSource></illuminationSettings>
<objectiveSettings><objective>20</objective></objectiveSettings></scanSettings></image></collection></scn>"""
LEICA_LEVEL = '<dimension sizeX="{0}" sizeY="{0}" r="{1}" ifd="{1}"/>'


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


def write_large(path: Path, kather: Path, kind: str, side: int, tissue_side: int, piece_bytes: int = 0) -> Path:
    """Glass with a square of tissue. A pattern repeats, so that few of the file's tiles need encoding.

    Each of them is padded with zeros to `piece_bytes`.
    """
    suffix, compression, mpp = KINDS[kind]
    period = 16 * PIECE
    count = round(period * mpp / KATHER_MPP / KATHER_SIDE)
    pattern = Image.fromarray(resize(join(sample(kather, "0[1-7]*", count**2), count), period, period))
    glass = Image.fromarray(resize(sample(kather, "08*", 1)[0], PIECE, PIECE))
    start = (side - tissue_side) // 2 // period * period

    def encode(piece: Image.Image) -> bytes:
        if compression == "jpeg":
            piece.save(file := io.BytesIO(), "JPEG", quality=70)
            return file.getvalue()
        return bytes(imagecodecs.jpeg2k_encode(np.asarray(piece), level=32, codecformat="j2k", reversible=False))

    def pieces(times: int) -> Iterator[bytes]:
        reduced, encoded = pattern.reduce(times), {}
        blank = Image.fromarray(np.tile(glass.reduce(times), (times, times, 1)))
        for top, left in np.ndindex(*[-(-(side // times) // PIECE)] * 2):
            corner = np.array([left, top]) * PIECE - start // times
            part = (np.clip(tissue_side // times - corner, 0, PIECE) * (corner >= 0).all()).tolist()
            key = (*(corner % reduced.width).tolist(), *part) if all(part) else None
            if key not in encoded:
                piece = blank.copy()
                if key:
                    piece.paste(reduced.crop((key[0], key[1], key[0] + part[0], key[1] + part[1])))
                encoded[key] = encode(piece).ljust(piece_bytes, b"\0")
            yield encoded[key]

    layout = aperio(mpp) | ({"photometric": "ycbcr", "subsampling": (2, 2)} if compression == "jpeg" else {})
    if suffix == ".scn":
        levels = "".join(LEICA_LEVEL.format(side // 4**number, number) for number in range(3))
        layout |= {"description": LEICA.format(round(side * mpp * 1000), levels), "resolutionunit": "centimeter"}
        layout["resolution"] = (1e4 / mpp,) * 2
    path = path.with_suffix(suffix)
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for times in (1, 4, 16):
            shape = (side // times, side // times, 3)
            tiff.write(pieces(times), shape=shape, dtype=np.uint8, compression=compression, **layout)
    return path


def fresh(function: Callable[..., Any], *arguments: Any) -> Any:
    """A child inherits its parent's peak of memory, so this process must stay small."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def time_scan(path: Path, options: argparse.Namespace) -> list[str]:
    model = histovote.load(options.model, options.registry, "cpu")
    times = []
    for _ in range(options.repeats):
        began, spent = time.perf_counter(), time.process_time()
        (result,) = scan_slides(path, path.parent / "out", model=model, force=True)
        times.append((time.perf_counter() - began, time.process_time() - spent))
    assert result.summary, result.error
    (wall, cpu), tiles = map(statistics.median, zip(*times, strict=True)), result.summary.tiles
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return [f"{tiles:,}", f"{wall:.1f}", f"{tiles / wall:,.0f}", f"{cpu / tiles * 1e6:,.0f}", f"{peak:.0f}"]


def time_kinds(work: Path, options: argparse.Namespace, kinds: list[str], side: int, tissue_side: int) -> None:
    paths = {kind: fresh(write_large, work / kind, options.kather, kind, side, tissue_side) for kind in kinds}
    header = [f"{side:,} px a side, {options.model}", "Tiles", "Seconds", "Tiles/s", "CPU us a tile", "Peak MB"]
    print(table(header, [[kind, *fresh(time_scan, path, options)] for kind, path in paths.items()]))


def speed(work: Path, options: argparse.Namespace) -> None:
    """With networks that cost nothing (`python -m benchmarks.serving.free_model`), this times reading and writing."""
    time_kinds(work, options, options.kinds or list(KINDS), options.side, options.side - PIECE)


def large(work: Path, options: argparse.Namespace) -> None:
    time_kinds(work, options, options.kinds or ["svs"], 50_000, 15_000)


def stored(work: Path, options: argparse.Namespace) -> None:
    """What a stored scan costs in disk, and how long other answers take from it."""
    path = fresh(write_large, work / "stored", options.kather, "svs", options.side, options.side - PIECE)
    tiles = np.concatenate([sample(options.kather, pattern, 20) for pattern in ("01*", "05*")])
    model = histovote.load(options.model, options.registry, "cpu")
    corrected = histovote.train(tiles, labels=["tumor"] * 20 + ["mucus"] * 20, parent=model, mpp=KATHER_MPP).model
    runs: dict[str, dict[str, Any]] = {
        "the scan": {"out": work / "kept"},
        "another fusion rule": {"out": work / "kept", "fusion": "mean"},
        "a corrected model": {"out": work / "kept", "model": corrected},
        "a scan that keeps no features": {"out": work / "bare", "keep_features": False},
    }
    rows = []
    for name, settings in runs.items():
        began = time.perf_counter()
        (result,) = scan_slides(path, **{"model": model} | settings)
        seconds, size = time.perf_counter() - began, (settings["out"] / "stored.scan").stat().st_size
        rows.append([name, f"{len(result.tiles):,}", f"{seconds:.2f}", f"{size / 1e6:.1f}"])
    print(table([f"{options.side:,} px a side, {options.model}", "Tiles", "Seconds", "Stored scan, MB"], rows))


def wsinfer(work: Path, options: argparse.Namespace) -> None:
    """Both whole commands, start-up included. WSInfer runs one float32 ResNet-18 on tiles of our size and scale."""
    if not options.wsinfer:
        print("No --wsinfer, so WSInfer is left out.")
        return
    card = Registry(options.registry).resolve(options.model).card()
    peer = [options.wsinfer, Path(__file__).with_name("wsinfer_peer.py")]
    network = ["--model-path", work / "resnet18.pt", "--config", work / "resnet18.json"]
    own = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | {"HF_HUB_OFFLINE": "1"}

    def run(*command: object, env: dict[str, str] | None = None) -> float:
        began = time.perf_counter()
        done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True, cwd=work, check=False)
        assert not done.returncode, done.stderr
        return time.perf_counter() - began

    def tiles(pattern: str) -> int:
        (file,) = work.glob(pattern)
        return len(file.read_text().splitlines()) - 1

    run(*peer, "prepare", work / "resnet18", card.tile_size, card.mpp, *card.classes, env=own)
    model = ["--model", options.model, *(["--registry", options.registry] if options.registry else [])]
    rows = []
    for kind in options.kinds or ["svs"]:
        (work / kind).mkdir()
        fresh(write_large, work / kind / "slide", options.kather, kind, options.side, options.side - PIECE)
        command = [sys.executable, "-c", "from histovote.cli.main import main; main()", "slide", work / kind]
        ours = run(*command, "--out", work / f"{kind}-ours", "--device", "cpu", *model)
        theirs = run(*peer, "run", "--wsi-dir", work / kind, "--results-dir", work / f"{kind}-peer", *network, env=own)
        counts = tiles(f"{kind}-ours/*.tiles.csv"), tiles(f"{kind}-peer/model-outputs-csv/*.csv")
        rows.append([kind, *(f"{count:,}" for count in counts), f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.1f}"])
    header = [f"{options.side:,} px a side", "Our tiles", "WSInfer's", "Our seconds", "WSInfer's", "Times as fast"]
    print(table(header, rows))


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


def faded(work: Path, options: argparse.Namespace) -> None:
    """A mosaic of the six dense classes with less and less stain, against the labels that it gets unfaded."""
    model = histovote.load(options.model, options.registry, "cpu")
    pixels = np.pad(join(sample(options.kather, "0[1-6]*", 144), 12), [(300, 300)] * 2 + [(0, 0)], constant_values=245)
    rows, clear = [], None
    for strength in (1, 0.6, 0.4, 0.25):
        paler = np.rint(255 * (pixels / 255) ** strength).astype(np.uint8)
        found = scan_rows(model, write_small(work / f"faded {strength}.svs", paler, KATHER_MPP, "jpeg"))
        clear = clear or found
        same = np.mean([found.get(corner, {}).get("label") == row["label"] for corner, row in clear.items()])
        rows.append([f"{strength:.0%}", f"{np.mean([not row['label'] for row in found.values()]):.0%}", f"{same:.0%}"])
    print(table(["Stain left", "Rejected", "Same label"], rows))


def main() -> None:
    parts = {part.__name__: part for part in (speed, stored, wsinfer, large, many, mosaic, fat, faded)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kather", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--registry", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--kinds", nargs="+", choices=KINDS)
    parser.add_argument("--side", type=int, default=15_000, help="in pixels, for speed, stored and wsinfer")
    parser.add_argument("--wsinfer", type=Path, metavar="PYTHON")
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    print(processor())
    with tempfile.TemporaryDirectory() as work:
        for name in options.only:
            parts[name](Path(work), options)


if __name__ == "__main__":
    main()
