"""Times `histovote train` on 2,000 tiles of 224 px, beside a bare ResNet-18 that only classifies as many.

python -m benchmarks.heads KATHER_2016_FOLDER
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
from histovote.runtime.threads import spread

SLIDE = r"CRC-Prim-HE-(\d\d)"


def write_tiles(source: Path, folder: Path, count: int) -> None:
    data = read_labelled(source)

    def write(index: int) -> None:
        path = folder / data.classes[data.labels[index]] / f"{data.paths[index].stem}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(resize(read_image(data.paths[index]).pixels, 224, 224)).save(path, compress_level=1)

    spread(write, evenly(len(data), count))


def time_training(folder: Path) -> float:
    """Seconds from the start of the process to its end."""
    command = [sys.executable, "-c", "from histovote.cli.main import main; main()", "train", str(folder / "tiles")]
    command += ["--name", "timed", "--mpp", "0.33", "--group-by", SLIDE, "--registry", str(folder / "registry")]
    start = time.perf_counter()
    subprocess.run([*command, "--device", "cpu"], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tiles", type=Path)
    parser.add_argument("--count", type=int, default=2000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_tiles(arguments.tiles, Path(scratch) / "tiles", arguments.count)
        bare = arguments.count / time_yardstick(3)
        first, second = time_training(Path(scratch)), time_training(Path(scratch))
    print(f"A bare float32 ResNet-18 classifies {arguments.count:,} tiles in {bare:.1f} s")
    print(f"histovote train: {first:.1f} s, or {first / bare:.2f} times that")
    print(f"Again, with cached embeddings: {second:.1f} s")


if __name__ == "__main__":
    main()
