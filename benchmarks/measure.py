"""What the benchmarks share: tiles, timing, and Markdown tables."""

import io
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from histovote.arrays import Indices, Pixels
from histovote.data.labelled import read_labelled
from histovote.imaging.decode import read_image
from histovote.imaging.windows import to_tile
from histovote.model.card import Card
from histovote.runtime.threads import cpu_budget, parallel_map

DOCS = Path(__file__).resolve().parents[1] / "docs"

# Kather's own files are PackBits TIFF.
FORMATS = {"TIFF": {"compression": "packbits"}, "PNG": {"compress_level": 6}, "JPEG": {"quality": 90}}


def encode(pixels: Pixels, kind: str) -> bytes:
    Image.fromarray(pixels).save(buffer := io.BytesIO(), kind, **FORMATS[kind])
    return buffer.getvalue()


def labelled_tiles(folder: Path, card: Card, most: int) -> tuple[Pixels, Indices, list[Path]]:
    """Up to `most` tiles of the card's size, in a seeded order that mixes the classes, with labels and paths."""
    data = read_labelled(folder).match(card.classes)
    data = data.subset(np.random.default_rng(0).permutation(len(data))[:most])
    tiles = parallel_map(lambda path: to_tile(read_image(path), card.tile_size, card.mpp), data.paths)
    return np.stack(tiles), data.labels, list(data.paths)


def median_seconds(work: Callable[[], object], budget: float) -> float:
    """The median time of a call, over as many calls as start within `budget` seconds."""
    times: list[float] = []
    end = time.perf_counter() + budget
    while (start := time.perf_counter()) < end or not times:
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{cpu_budget()} cores of {name}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
