"""The fine map against hand-drawn masks, and what it adds to a scan's time.

    python -m benchmarks.maps DATA [--only masks|polyp|time]

DATA holds `wsss4luad` (`images` and `masks`), `polyp` and `kather2016`.

An image's fold is its number modulo 3. The map's settings were chosen on fold 0, which is therefore not reported.
Folds 1 and 2 are each mapped by a `default` model of the other two, on tiles of 80 µm that are half one class or more.
IoU pools the pixels that a mask scores, and one with no answer is a miss. The error in stroma's share of tumour and
stroma is the mean over images. "Tiles" paints each tile with its label.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import shapely
import tifffile
from PIL import Image

import histovote
from histovote.slides.outputs import results
from histovote.slides.polygons import trace
from histovote.slides.training_tiles.cut import cut_tiles

CLASSES = ("tumor", "stroma", "normal")


def masks(data: Path, work: Path, folds: list[int]) -> None:
    truths = {file.stem: np.array(Image.open(file)) for file in sorted((data / "wsss4luad/masks").glob("*.png"))}
    for name, truth in truths.items():
        tifffile.imwrite(work / f"{name}.tif", np.array(Image.open(data / f"wsss4luad/images/{name}.jpg")))
        features = [
            {"geometry": shapely.geometry.mapping(piece), "properties": {"classification": CLASSES[code - 1]}}
            for piece, code in zip(*trace(truth), strict=True)
            if code
        ]
        (work / f"{name}.geojson").write_text(json.dumps([{"type": "Feature"} | each for each in features]))
    counts: dict[str, list[np.ndarray]] = {"tiles": [], "fine map": [], "fine map, from outlines": []}
    for fold in folds:
        tested, tiles = [name for name in truths if int(name) % 3 == fold], work / f"tiles-{fold}"
        others = [work / f"{name}.tif" for name in truths if name not in tested]
        cut_tiles(others, work, tiles, tile_size=80, tile_mpp=1, mpp=1, min_cover=0.5)
        for row in ("fine map, from outlines", "fine map"):
            model, out = histovote.train(tiles, "lung", registry=work / "registry").model, work / f"{fold} {row}"
            for result in histovote.scan(
                [work / f"{name}.tif" for name in tested], model, out=out, mpp=1, progress=False
            ):
                truth, codes = truths[result.name], np.array([0, *(CLASSES.index(name) + 1 for name in model.classes)])
                mask = Image.fromarray(tifffile.imread(out / f"{result.name}.mask.tif"))
                found = {row: codes[np.array(mask.resize(truth.shape[::-1], Image.Resampling.NEAREST))]}
                if row == "fine map":
                    found["tiles"] = np.zeros_like(truth)
                    for tile in result.tiles.dropna().iloc[::-1].itertuples():
                        found["tiles"][tile.miny :, tile.minx :][:80, :80] = CLASSES.index(tile.label) + 1
                for key, labels in found.items():
                    counts[key].append(np.bincount((4 * truth + labels)[truth > 0], minlength=16).reshape(4, 4))
            if (tiles / ".outlines").exists():
                (tiles / ".outlines").rename(work / f"outlines-{fold}")
    print(f"{len(counts['tiles'])} images\n| Map | IoU: tumour and stroma | normal | Error in stroma's share |")
    for row, tables in counts.items():
        total = np.sum(tables, 0)
        iou = (np.diag(total) / (total.sum(0) + total.sum(1) - np.diag(total)))[1:]
        errors = [
            abs(n[2].sum() / n[1:3].sum() - n[:, 2].sum() / max(n[:, 1:3].sum(), 1)) for n in tables if n[1:3].any()
        ]
        print(f"| {row} | {iou[:2].mean():.3f} | {iou[2]:.3f} | {np.mean(errors):.3f} |", flush=True)


def kather_tiles(data: Path, folder: str, count: int) -> list[np.ndarray]:
    (found,) = (each for each in (data / "kather2016").iterdir() if folder in each.name.lower())
    return [np.array(Image.open(file).convert("RGB")) for file in sorted(found.iterdir())[:: 500 // count][:count]]


def write_slide(path: Path, side: int, plan: np.ndarray, tiles: list[list[np.ndarray]]) -> Path:
    """`plan` has a kind of tissue, or -1, for each 300 px square."""
    rng, glass = np.random.default_rng(0), np.full((300, 300, 3), 243, np.uint8)
    squares = [
        [np.vstack([np.hstack(each[n : n + 2]), np.hstack(each[n + 2 : n + 4])]) for n in range(0, len(each) - 3, 4)]
        for each in tiles
    ]
    squares = np.array([*(square for kind in squares for square in kind), glass])
    per_kind = (len(squares) - 1) // len(tiles)
    chosen = np.where(plan < 0, -1, plan * per_kind + rng.integers(per_kind, size=plan.shape))

    def blocks():
        import imagecodecs

        empty = imagecodecs.jpeg8_encode(np.full((1200, 1200, 3), 243, np.uint8), level=90)
        for y, x in np.ndindex(*(-(-side // 1200),) * 2):
            own = np.pad(chosen, (0, 4), constant_values=-1)[4 * y : 4 * y + 4, 4 * x : 4 * x + 4]
            yield empty if own.max() < 0 else imagecodecs.jpeg8_encode(np.hstack(np.hstack(squares[own])), level=90)

    small = np.array([Image.fromarray(each).reduce(15) for each in squares])
    with tifffile.TiffWriter(path) as tiff:
        scale = {"resolution": (1e4 / 0.495,) * 2, "resolutionunit": "centimeter", "metadata": None}
        tiff.write(blocks(), shape=(side, side, 3), dtype=np.uint8, tile=(1200, 1200), compression="jpeg", **scale)
        reduced = np.hstack(np.hstack(small[chosen]))[: side // 15, : side // 15]
        tiff.write(reduced, tile=(256, 256), subfiletype=1, metadata=None)
    return path


def polyp(data: Path, work: Path) -> None:
    plan = np.pad(np.zeros((8, 8), int), 2, constant_values=-1)
    fat = write_slide(work / "fat.tif", 3600, plan, [kather_tiles(data, "adipose", 256)])
    for name, slide, mpp in (
        ("the polyp, which has none", data / "polyp/polyp.tif", 0.48),
        ("fat amid glass", fat, None),
    ):
        result = histovote.scan(slide, mpp=mpp, progress=False)
        geometry, found = result.summary.geometry, result.summary.classes["adipose"]
        of_tiles = found.tiles * np.prod(geometry.tile) * np.prod(geometry.mpp) / 1e6
        print(f"Fat in {name}: {of_tiles:.3f} mm2 of tiles, {found.area_mm2:.3f} in the fine map", flush=True)


def times(data: Path, work: Path, sides: list[int]) -> None:
    """The CPU time of all that the map and its measures add, by timing those steps within one scan."""
    from scipy import ndimage

    from histovote.runtime.threads import cpu_budget
    from histovote.slides import scan

    os.environ["HISTOVOTE_THREADS"] = "1"  # Or a step's time on other threads would not be counted.
    cpu_budget.cache_clear()
    spent: list[float] = []

    def timed(function):
        def run(*args, **options):
            start = time.thread_time()
            found = function(*args, **options)
            spent.append(time.thread_time() - start)
            return found

        return run

    scan.tile_detail, results.write_mask, results.write_outlines = map(
        timed, (scan.tile_detail, results.write_mask, results.write_outlines)
    )
    write = results.Results.write
    results.Results.write = lambda self, *args: (timed(lambda: self.outlines)(), write(self, *args))[1]
    tiles = [kather_tiles(data, name, 100) for name in ("tumor", "stroma", "lympho", "mucosa", "adipose")]
    study = {"ratios": "tsr=stroma/(tumor+stroma) in tumor bed", "zones": "tumor:-500..500", "hotspot": 1000}
    for side in sides:
        count, rng = -(-side // 300), np.random.default_rng(0)
        plan = ndimage.gaussian_filter(rng.normal(size=(count, count, 5)), (2, 2, 0)).argmax(2)
        plan[np.hypot(*(np.indices(plan.shape) - count / 2)) > 28] = -1  # Some 10,000 tiles.
        slide, start = write_slide(work / f"{side}.tif", side, plan, tiles), time.process_time()
        spent.clear()
        found = histovote.scan(slide, out=work / str(side), progress=False, **study).summary
        total, added = time.process_time() - start, sum(spent)
        print(
            f"{side:,} px, {found.tiles:,} tiles: {added:.2f} of {total:.1f} CPU s, {added / (total - added):.1%} more",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=["masks", "polyp", "time"])
    parser.add_argument("--folds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--sides", type=int, nargs="+", default=[15_000, 50_000])
    given = parser.parse_args()
    for part, run, more in (("masks", masks, [given.folds]), ("polyp", polyp, []), ("time", times, [given.sides])):
        if given.only in (None, part):
            with tempfile.TemporaryDirectory() as scratch:
                run(given.data, Path(scratch), *more)
