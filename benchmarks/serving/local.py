"""What runs without a server: the yardstick, the networks alone, Python and the CLI."""

import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.measure import median_seconds
from benchmarks.serving.over_http import Figures
from benchmarks.serving.process import HISTOVOTE
from benchmarks.serving.workload import Workload
from benchmarks.yardstick import time_yardstick

CLI_FILES = 2000


def time_engine(work: Workload, seconds: float) -> Figures:
    """Tiles/s, and milliseconds for one tile."""
    tiles = work.images.tiles
    with work.version.open("cpu") as model:
        return {
            "tiles": len(tiles) / median_seconds(partial(model.engine.run, tiles), seconds),
            "latency": 1000 * median_seconds(partial(model.engine.run, tiles[:1]), seconds / 4),
        }


def time_python(work: Workload, seconds: float) -> Figures:
    """Tiles/s."""
    with work.version.open("cpu") as model:
        cases = {
            "arrays": partial(model.predict, work.images.tiles),
            "files": partial(model.predict, work.images.files["TIFF"]),
            "cascade": partial(model.predict, work.images.files["TIFF"], cascade=True),
        }
        return {name: len(work.images.tiles) / median_seconds(case, seconds) for name, case in cases.items()}


def time_cli(work: Workload, seconds: float) -> Figures:
    """Seconds, start-up included."""

    def command(*arguments: str) -> float:
        run = partial(subprocess.run, [HISTOVOTE, *arguments], check=True, capture_output=True)
        return median_seconds(run, seconds)

    with tempfile.TemporaryDirectory() as folder:
        files = work.images.files["TIFF"]
        for index in range(CLI_FILES):
            Path(folder, f"{index}.tif").write_bytes(files[index % len(files)])
        options = ["--format", "csv", *work.model_options]
        return {
            "help": command("--help"),
            "one": command("predict", f"{folder}/0.tif", *options),
            "many": command("predict", folder, *options),
        }


LOCAL: dict[str, Callable[[Workload, float], Figures]] = {
    "yardstick": lambda _, seconds: {"tiles": time_yardstick(seconds)},
    "engine": time_engine,
    "python": time_python,
    "cli": time_cli,
}
