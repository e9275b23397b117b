"""What runs without a server: the yardstick, the bare engine, Python and the CLI."""

import subprocess
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.measure import median_seconds
from benchmarks.serving.over_http import Figures
from benchmarks.serving.servers import HISTOVOTE
from benchmarks.serving.workload import Workload
from benchmarks.serving.yardstick import time_yardstick
from histovote.runtime.cpu import CpuEngine
from histovote.runtime.graph_file import GraphFile

CLI_FILES = 4000


def time_engine(work: Workload, seconds: float) -> Figures:
    """Tiles/s, and milliseconds for one tile."""
    tiles, card = work.tiles[:200], work.card
    floats = CpuEngine(
        [GraphFile(work.version.folder, member.graphs["float32"].file) for member in card.members], card.tile_size
    )
    run_floats = partial(floats.run, tiles[:64], range(len(card.members)), ["probabilities", "features"])
    with work.version.open("cpu") as model:
        return {
            "yardstick": time_yardstick(seconds),
            "float32": 64 / median_seconds(run_floats, seconds),
            "served": len(tiles) / median_seconds(partial(model.engine.run, tiles), seconds),
            "latency": 1000 * median_seconds(partial(model.engine.run, tiles[:1]), seconds / 4),
        }


def time_python(work: Workload, seconds: float) -> Figures:
    """Tiles/s."""
    with work.version.open("cpu") as model:
        cases = {
            "arrays": partial(model.predict, work.tiles),
            "files": partial(model.predict, work.files["TIFF"]),
            "cascade": partial(model.predict, work.files["TIFF"], cascade=True),
        }
        return {name: len(work.tiles) / median_seconds(case, seconds) for name, case in cases.items()}


def time_cli(work: Workload, seconds: float) -> Figures:
    """Seconds, start-up included."""

    def command(*arguments: str) -> float:
        run = partial(subprocess.run, [HISTOVOTE, *arguments], check=True, capture_output=True)
        return median_seconds(run, seconds)

    with tempfile.TemporaryDirectory() as folder:
        files = work.files["TIFF"]
        for index in range(CLI_FILES):
            Path(folder, f"{index}.tif").write_bytes(files[index % len(files)])
        options = ["--format", "csv", *work.model_options]
        return {
            "help": command("--help"),
            "one": command("predict", f"{folder}/0.tif", *options),
            "many": command("predict", folder, *options),
        }


LOCAL = {"engine": time_engine, "python": time_python, "cli": time_cli}
