"""Times our training loop beside a plain Keras `fit`, or measures the memory of `histovote train`.

    python -m benchmarks.training speed
    python -m benchmarks.training memory [COUNT...]

Weights are random and tiles are synthetic: neither changes the work. Each speed is of the epochs after the first,
which compiles; the frozen row is of a whole fit, since its point is what the first epoch saves.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import processor, table
from tests.synthetic import CLASSES, make_tile, make_tiles

_SIDE, _TILES, _FROZEN_EPOCHS = 150, 256, 30
_SMALL_SIDE = 64


def _speed(work: Path) -> str:
    import keras

    from histovote_train.config.recipe import load_recipe
    from histovote_train.fitting.examples import Examples
    from histovote_train.fitting.loop import fit
    from histovote_train.networks.classifier import build_classifier

    tiles, labels = make_tiles(_TILES // len(CLASSES), size=_SIDE)
    train, validation = Examples(tiles, labels), Examples(tiles[:32], labels[:32])

    def rate(marks: list[float], frozen: bool) -> str:
        timed = marks if frozen else marks[1:]
        return f"{(len(timed) - 1) * _TILES / (timed[-1] - timed[0]):,.0f}"

    rows = []
    cases = [("deep", "mobilenetv2", 3), ("default", "resnet18", 3), ("ecnn", "mobilenetv2", _FROZEN_EPOCHS)]
    for recipe, name, epochs in cases:
        settings = load_recipe(recipe, ["weights=random", "least_steps=1", f"epochs={epochs}"]).members[name]
        frozen = settings.freeze == "all"
        network, ours = build_classifier(settings, _SIDE, len(CLASSES)), [time.perf_counter()]
        folder = work / f"{recipe}-{name}"
        mark = lambda *_, marks=ours: marks.append(time.perf_counter())  # noqa: E731
        fit(network, settings, train, validation, folder, name=name, seed=0, after_epoch=mark)

        network, plain = build_classifier(settings, _SIDE, len(CLASSES)), [time.perf_counter()]
        network.compile(settings.optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        mark = lambda *_, marks=plain: marks.append(time.perf_counter())  # noqa: E731
        # A plain epoch costs the same each time, so three stand for any number.
        timing = {"epochs": 3, "callbacks": [keras.callbacks.LambdaCallback(on_epoch_end=mark)], "verbose": 0}
        network.fit(tiles, labels, settings.batch_size, validation_data=(tiles[:32], labels[:32]), **timing)
        rows.append([f"`{recipe}`, {name}", rate(ours, frozen), rate(plain, False)])
    return table(["Training tiles/s", "histovote", "Plain `fit`, no augmentation or checkpoints"], rows)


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
        command += ["--name", "memory", "--registry", work / "registry", "--epochs", "1"]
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
