"""Times our training loop beside a plain Keras `fit`, or measures the memory of `histovote train`.

    python -m benchmarks.training speed
    python -m benchmarks.training memory [COUNT...]

Weights are random and tiles are synthetic: neither changes the work. Each speed is of the steps after the first epoch,
which compiles, in a process of its own. The plain `fit` has the same network, with Keras's own batch normalisation.
"""

import argparse
import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import processor, table
from tests.synthetic import CLASSES, make_tile, make_tiles

_SIDE, _TILES, _EPOCHS = 150, 128, 3
_SMALL_SIDE = 64


def _rates(member: str, plain: bool, work: Path) -> tuple[float, float]:
    """Tiles a second, and a second of CPU time."""
    import keras

    from histovote_train.config import load_recipe
    from histovote_train.fitting import Examples, fit, keep_freed_memory
    from histovote_train.networks.blocks import BatchNorm
    from histovote_train.networks.classifier import build_classifier

    if plain:
        del BatchNorm.call
    else:
        keep_freed_memory()
    tiles, labels = make_tiles(_TILES // len(CLASSES), size=_SIDE)
    settings = load_recipe("deep", ["weights=random", "least_steps=1", f"epochs={_EPOCHS}"]).members[member]
    network, marks = build_classifier(settings, _SIDE, len(CLASSES)), []

    def mark(*_: object) -> None:
        marks.append((time.perf_counter(), time.process_time()))

    if plain:
        network.compile(settings.optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=mark)]
        network.fit(
            tiles, labels, settings.batch_size, _EPOCHS, 0, callbacks, validation_data=(tiles[:16], labels[:16])
        )
    else:
        train, validation = Examples(tiles, labels), Examples(tiles[:16], labels[:16])
        fit(network, settings, train, validation, work / member, name=member, seed=0, after_epoch=mark)
    wall, cpu = (_EPOCHS - 1) * _TILES / np.subtract(marks[-1], marks[0])
    return wall, cpu


def _speed(work: Path) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:

        def measured(member: str, plain: bool) -> str:
            return "{:,.0f} ({:,.0f})".format(*pool.submit(_rates, member, plain, work).result())

        rows = [[member, measured(member, False), measured(member, True)] for member in ("mobilenetv2", "resnet18")]
    return table(["Tiles/s (for each CPU second)", "`deep`", "Plain `fit`, no augmentation or checkpoints"], rows)


def _memory(work: Path, counts: list[int]) -> str:
    rows = []
    sheets = {name: make_tile(name, 2048) for name in CLASSES[:3]}
    random = np.random.default_rng(0)
    for count in sorted(counts):
        for name, sheet in sheets.items():
            (folder := work / str(count) / name).mkdir(parents=True)
            for number, (top, left) in enumerate(random.integers(2048 - _SMALL_SIDE, size=(count // len(sheets), 2))):
                Image.fromarray(sheet[top : top + _SMALL_SIDE, left : left + _SMALL_SIDE]).save(
                    folder / f"{number}.bmp"
                )
        command = [sys.executable, "-c", "from histovote.cli.main import main; main()", "train", work / str(count)]
        command += ["--name", "memory", "--recipe", "deep", "--registry", work / "registry", "--epochs", "1"]
        for change in ("only=resnet18", "backbone=mobilenetv4", "stages=1", "weights=random"):
            command += ["--set", change]
        started = time.perf_counter()
        subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
        # The peak of all children so far, which is why the counts rise.
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
        rows.append([f"{count:,}", f"{peak:,.0f}", f"{time.perf_counter() - started:.0f}"])
    return table([f"Tiles of {_SMALL_SIDE} px", "Peak memory, MB", "Seconds"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("counts", nargs="*", type=int, default=[5_000, 100_000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        result = _speed(Path(work)) if options.what == "speed" else _memory(Path(work), options.counts)
    print(f"{processor()}\n\n{result}")


if __name__ == "__main__":
    main()
