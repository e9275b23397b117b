"""The `default` recipe: its accuracy, and its speed beside the yardstick, a bare float32 ResNet-18.

    python -m benchmarks.heads PART DATA [--encoder NAME]... [--views N]

training    2,000 tiles of 224 px, from the start of the command to its end
serving     a model of 256 px tiles, over HTTP and on a slide
panda, lc25000, wsss4luad    the share of tiles that are right, in three folds by group

DATA holds the folders `kather2016`, `panda`, `lc25000_colon` and `wsss4luad`.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

import histovote
from benchmarks.measure import processor, table
from benchmarks.serving.over_http import time_server
from benchmarks.serving.servers import SERVERS
from benchmarks.serving.workload import Workload, load_images
from benchmarks.slides import write_large
from benchmarks.yardstick import time_yardstick
from histovote.arrays import Pixels, evenly
from histovote.data.labelled import read_labelled
from histovote.evaluation.predictions import MODEL
from histovote.imaging.decode import read_image
from histovote.imaging.resample import resize
from histovote.registry import Registry
from histovote.runtime.threads import parallel_map
from histovote.slides import scan_slides

TILES = 2000
SLIDE = r"CRC-Prim-HE-(\d\d)"
CASES = ["16x1", "4x25", "16x1-png", "4x25-png", "16x1-jpeg", "4x25-jpeg"]
LUNG_CLASSES, LUNG_SIDE = ("tumor", "stroma", "normal"), 80


def write_tiles(source: Path, folder: Path, count: int, side: int) -> Path:
    data = read_labelled(source)

    def write(index: int) -> None:
        path = folder / data.classes[data.labels[index]] / f"{data.paths[index].stem}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(resize(read_image(data.paths[index]).pixels, side, side)).save(path, compress_level=1)

    parallel_map(write, evenly(len(data), count))
    return folder


def time_training(tiles: Path, options: argparse.Namespace) -> float:
    """Seconds from the start of the process to its end. The registry lies beside the tiles."""
    command = [sys.executable, "-c", "from histovote.cli.main import main; main()", "train", str(tiles)]
    command += ["--name", "timed", "--mpp", "0.5", "--group-by", SLIDE, "--registry", str(tiles.with_name("registry"))]
    command += [f"--encoder={name}" for name in options.encoder or ()]
    command += [f"--set=views={options.views}"] if options.views else []
    start = time.perf_counter()
    subprocess.run([*command, "--device", "cpu"], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def training(options: argparse.Namespace, scratch: Path) -> None:
    tiles = write_tiles(options.data / "kather2016", scratch / "tiles", TILES, 224)
    bare = TILES / time_yardstick(3)
    print(f"A bare float32 ResNet-18 classifies {TILES:,} tiles in {bare:.1f} s")
    first = time_training(tiles, options)
    print(f"histovote train: {first:.1f} s, or {first / bare:.2f} times that", flush=True)
    print(f"Again, with cached embeddings: {time_training(tiles, options):.1f} s")


def serving(options: argparse.Namespace, scratch: Path) -> None:
    kather, registry = options.data / "kather2016", scratch / "registry"
    time_training(tiles := write_tiles(kather, scratch / "tiles", 200, 256), options)
    before = time_yardstick(3)
    work = Workload(registry, "timed", load_images(Registry(registry).resolve("timed"), tiles))
    figures = time_server(SERVERS["ours"], work, scratch, CASES, options.seconds)
    rows = {f"HTTP, {case}": (figures[case], figures[f"{case} cpu"] / 1000) for case in CASES}
    slide, model = write_large(scratch / "slide", kather, "svs", 12_800, 12_544), work.version.open("cpu")
    began, spent = time.perf_counter(), time.process_time()
    count = len(scan_slides(slide, scratch / "out", model=model)[0].tiles)
    rows[f"A slide of {count:,}"] = count / (time.perf_counter() - began), 1000 * (time.process_time() - spent) / count
    bare = (before + time_yardstick(3)) / 2
    header = [f"256 px; the yardstick does {bare:.0f} a second", "Tiles/s", "Times the yardstick", "CPU ms a tile"]
    print(
        table(header, ([case, f"{rate:.0f}", f"{rate / bare:.2f}", f"{ms:.1f}"] for case, (rate, ms) in rows.items()))
    )


def lung_tiles(folder: Path) -> Iterator[tuple[Pixels, str, str]]:
    """Each tile of a grid in which one class covers over half: its pixels, that class, and its image's name."""
    for path in sorted((folder / "images").iterdir()):
        pixels, mask = read_image(path).pixels, np.asarray(Image.open(folder / "masks" / f"{path.stem}.png"))
        for row, col in np.ndindex(len(mask) // LUNG_SIDE, mask.shape[1] // LUNG_SIDE):
            box = np.s_[row * LUNG_SIDE : (row + 1) * LUNG_SIDE, col * LUNG_SIDE : (col + 1) * LUNG_SIDE]
            counts = np.bincount(mask[box].ravel(), minlength=4)[1:4]
            if counts.max() > LUNG_SIDE**2 / 2:
                yield pixels[box], LUNG_CLASSES[counts.argmax()], path.stem


def accuracy(options: argparse.Namespace, _: Path) -> None:
    """Every second group, from the first, had no part in choosing the recipe."""
    settings = {"views": options.views} if options.views else {}
    named = {"folds": 3, "repeats": options.repeats, "encoders": options.encoder or (), "settings": settings}
    if options.part == "wsss4luad":
        tiles, labels, groups = zip(*lung_tiles(options.data / "wsss4luad"), strict=True)
        found = histovote.train(np.stack(tiles), labels=labels, groups=groups, **named).predictions
    else:
        found = histovote.train(next(options.data.glob(f"{options.part}*/labels.csv")), **named).predictions
    right = found.of(MODEL)[1] == found.truth
    unseen = np.unique(found.groups, return_inverse=True)[1] % 2 == 0
    repeats = ", ".join(f"{right[found.repeats == repeat].mean():.1%}" for repeat in np.unique(found.repeats))
    print(f"{options.part}: {right.mean():.2%} of {len(right) // options.repeats} tiles ({repeats}); ", end="")
    print(f"{right[unseen].mean():.2%} in the groups that chose nothing")


def main() -> None:
    parts = {"training": training, "serving": serving} | dict.fromkeys(["panda", "lc25000", "wsss4luad"], accuracy)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path)
    parser.add_argument("--encoder", action="append", help="in place of the recipe's")
    parser.add_argument("--views", type=int)
    parser.add_argument("--repeats", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=5, help="how long each HTTP case runs")
    options = parser.parse_args()
    print(processor())
    with tempfile.TemporaryDirectory() as scratch:
        parts[options.part](options, Path(scratch))


if __name__ == "__main__":
    main()
