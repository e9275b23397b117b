"""Measures the `default` recipe and `train --from`. DATA holds the folders `kather2016` and `nct_crc`.

python -m benchmarks.heads speed DATA    2,000 tiles of 224 px, beside a bare ResNet-18 that only classifies them
python -m benchmarks.heads adapt DATA    teaches the bundled model the class `muscle`
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.yardstick import time_yardstick
from histovote.arrays import evenly
from histovote.data.labelled import read_labelled
from histovote.data.tile_store import store_tiles
from histovote.heads.adaptation.adapt import adapt_tiles
from histovote.heads.adaptation.rescore import Rescorer
from histovote.imaging.decode import read_image
from histovote.imaging.resample import resize
from histovote.model.ood.image_stats import image_stats
from histovote.names import DEFAULT_MODEL
from histovote.registry import Registry
from histovote.runtime.threads import parallel_map

TILES = 2000
NCT_CLASSES = {"mus": "muscle", "norm": "mucosa", "str": "stroma"}
SLIDE = r"CRC-Prim-HE-(\d\d)"


def write_tiles(source: Path, folder: Path, count: int) -> None:
    data = read_labelled(source)

    def write(index: int) -> None:
        path = folder / data.classes[data.labels[index]] / f"{data.paths[index].stem}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(resize(read_image(data.paths[index]).pixels, 224, 224)).save(path, compress_level=1)

    parallel_map(write, evenly(len(data), count))


def time_training(folder: Path) -> float:
    """Seconds from the start of the process to its end."""
    command = [sys.executable, "-c", "from histovote.cli.main import main; main()", "train", str(folder / "tiles")]
    command += ["--name", "timed", "--mpp", "0.33", "--group-by", SLIDE, "--registry", str(folder / "registry")]
    start = time.perf_counter()
    subprocess.run([*command, "--device", "cpu"], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def speed(data: Path, scratch: Path) -> None:
    write_tiles(data / "kather2016", scratch / "tiles", TILES)
    bare = TILES / time_yardstick(3)
    first, second = time_training(scratch), time_training(scratch)
    print(f"A bare float32 ResNet-18 classifies {TILES:,} tiles in {bare:.1f} s")
    print(f"histovote train: {first:.1f} s, or {first / bare:.2f} times that")
    print(f"Again, with cached embeddings: {second:.1f} s")


def adapt(data: Path, scratch: Path, ref: str) -> None:
    """Every other tile of NCT-CRC teaches the model, and the rest test it."""
    registry, other, kather = Registry(scratch), read_labelled(data / "nct_crc"), read_labelled(data / "kather2016")
    names = np.array([NCT_CLASSES[other.classes[label]] for label in other.labels])
    kather = kather.subset(evenly(len(kather), TILES))
    with registry.load(ref, "cpu") as model:
        new, old = (
            store_tiles(each, scratch / f"{len(each)}.npy", model.card.tile_size, model.card.mpp)[:]
            for each in (other, kather)
        )
        start = time.perf_counter()
        done = adapt_tiles(model, new[::2], names[::2].tolist(), registry, "adapted")
        print(f"Adapted {model.card.name}@{model.card.version} in {time.perf_counter() - start:.1f} s")
        sets = {"NCT-CRC": (new[1::2], names[1::2]), "Kather 2016": (old, np.array(kather.classes)[kather.labels])}
        for title, (tiles, truth) in sets.items():
            outputs, stats, shares = model.engine.run(tiles), image_stats(tiles), []
            for version in (registry.resolve(ref), done.version):
                found = Rescorer(version, model.digest).score(outputs, stats).fused(model.card.fusion).logits.argmax(1)
                answers = np.array(done.classes)[found]
                shares.append(np.mean(answers == truth))
            muscle = np.mean((answers == "muscle") & (truth == "stroma"))
            print(f"{title}, {len(tiles):,} tiles: {shares[0]:.1%} before, {shares[1]:.1%} after")
            print(f"  {shares[1] + muscle:.1%} with the {muscle:.1%} that are labelled stroma, and now called muscle")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "adapt"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="the model to adapt")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.what == "speed":
            speed(arguments.data, Path(scratch))
        else:
            adapt(arguments.data, Path(scratch), arguments.model)


if __name__ == "__main__":
    main()
