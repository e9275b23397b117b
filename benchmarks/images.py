"""What reading an image costs: a tile in each format beside Pillow, a large region, and an oversized file.

    python -m benchmarks.images TILE

TILE is any H&E tile. Memory is the rise in the peak of a fresh process, which is measured on Linux only.
"""

import io
import multiprocessing
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import tifffile
from PIL import Image

from histovote.errors import InputError
from histovote.imaging.decode import read_image

FORMATS = {
    "TIFF, PackBits": ("TIFF", {"compression": "packbits"}),
    "TIFF, LZW": ("TIFF", {"compression": "tiff_lzw"}),
    "PNG": ("PNG", {}),
    "JPEG": ("JPEG", {"quality": 90}),
    "WebP, lossless": ("WEBP", {"lossless": True}),
    "BMP": ("BMP", {}),
    "JPEG 2000": ("JPEG2000", {}),
}


def microseconds(read: Callable[[bytes], object], data: bytes) -> float:
    return min(timeit.repeat(lambda: read(data), timer=time.process_time, number=20, repeat=10)) / 20 * 1e6


def with_pillow(data: bytes) -> object:
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def peak_megabytes() -> float:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1000


def cost(path: Path) -> str:
    before, start = peak_megabytes(), time.process_time()
    try:
        read_image(path)
        outcome = "read"
    except InputError as error:
        outcome = error.code
    return f"| {path.name} | {outcome} | {time.process_time() - start:.3f} | {peak_megabytes() - before:.0f} |"


def write_large(folder: Path, tile: Path) -> None:
    pixels = read_image(tile).pixels
    region = np.pad(pixels, ((0, 5000 - pixels.shape[0]), (0, 5000 - pixels.shape[1]), (0, 0)), "symmetric")
    Image.fromarray(region).save(folder / "5000px.jpg", quality=90)
    Image.fromarray(region).save(folder / "5000px.png", compress_level=1)
    Image.fromarray(region).convert("RGBA").save(folder / "5000px-alpha.png", compress_level=1)
    tifffile.imwrite(folder / "5000px-tiled.tif", region, tile=(256, 256), compression="jpeg")
    tifffile.imwrite(folder / "5000px-16bit.tif", region.astype(np.uint16) * 257)
    Image.new("1", (20000, 20000)).save(folder / "20000px.png")


@click.command(help=__doc__)
@click.argument("tile", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(tile: Path) -> None:
    image = Image.fromarray(read_image(tile).pixels)
    print("| Format | histovote, µs | Pillow, µs |\n| --- | --- | --- |")
    for name, (kind, options) in FORMATS.items():
        file = io.BytesIO()
        image.save(file, kind, **options)
        ours, theirs = (microseconds(read, file.getvalue()) for read in (read_image, with_pillow))
        print(f"| {name} | {ours:,.0f} | {theirs:,.0f} |")

    print("\n| File | Outcome | Seconds | MB |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        write_large(Path(folder), tile)
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            print(*pool.map(cost, sorted(Path(folder).iterdir()), chunksize=1), sep="\n")


if __name__ == "__main__":
    main()
