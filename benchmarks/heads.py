"""Times the `default` recipe on 2,000 tiles of 224 px, beside a bare ResNet-18 that only classifies them.

python -m benchmarks.heads DATA    DATA holds the folder `kather2016`
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from benchmarks.yardstick import time_yardstick
from histovote.arrays import evenly
from histovote.data.labelled import read_labelled
from histovote.imaging.decode import read_image
from histovote.imaging.resample import resize
from histovote.runtime.threads import parallel_map

TILES = 2000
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        speed(arguments.data, Path(scratch))


if __name__ == "__main__":
    main()
