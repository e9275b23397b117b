"""Tries changes to the `default` recipe on one member at a time, without touching any tile that is reported.

    python -m benchmarks.search DATA_FOLDER benchmarks/search.toml WORK_FOLDER [--jobs N]

The TOML file is a recipe whose members are the trials. The test part of Kather 2016 is dropped,
and three slides are held out of the rest. A trial is scored on validation tiles, on those slides, on those slides
redrawn in another lab's stains, and on half of LC25000's colon images (tumour or mucosa, of all eight classes).
"""

import argparse
import io
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import lc25000
from histovote.arrays import Pixels
from histovote.data.labelled import read_labelled
from histovote.data.splits.partition import Split
from histovote.data.tile_store import store_tiles
from histovote.imaging.stain import fit_target, normalise
from histovote.training.dataset import Dataset, sample, store_dataset
from histovote.training.splitting import make_splits
from histovote_train.config.recipe import load_recipe
from histovote_train.config.settings import Recipe
from histovote_train.dataset import start_run
from histovote_train.fitting.examples import Examples
from histovote_train.fitting.loop import forward
from histovote_train.methods import ensemble

SLIDE = r"CRC-Prim-HE-(\d\d)"
HELD_OUT_SLIDES = ("02", "03", "09")


def _through_jpeg(tile: Pixels) -> Pixels:
    buffer = io.BytesIO()
    Image.fromarray(tile).save(buffer, "JPEG", quality=75)
    return np.asarray(Image.open(buffer))


def prepare(folder: Path, recipe: Recipe, work: Path) -> tuple[Dataset, Split, dict[str, Examples]]:
    dataset = store_dataset(read_labelled(folder / "kather2016", SLIDE), recipe, work)
    data, tiles = dataset.data, dataset.tiles
    whole = make_splits(dataset, recipe)[0]
    away = np.flatnonzero(np.isin(data.groups or (), HELD_OUT_SLIDES))
    split = Split(np.setdiff1d(whole.train, away), np.setdiff1d(whole.validation, away), np.setdiff1d(away, whole.test))

    other = lc25000.halves(folder)[0].match(data.classes, lc25000.CLASSES)
    other_tiles = store_tiles(other, work / "lc25000.npy", dataset.tile_size, dataset.mpp)
    redrawn = normalise(tiles[split.test], fit_target("macenko", sample(other_tiles, 64)))
    checks = {
        "random": Examples(tiles.view(split.validation), data.labels[split.validation]),
        "slides": Examples(tiles.view(split.test), data.labels[split.test]),
        "redrawn": Examples(np.stack([_through_jpeg(tile) for tile in redrawn]), data.labels[split.test]),
        "lc25000": Examples(other_tiles, other.labels),
    }
    return dataset, split, checks


def run_trial(
    recipe: Recipe, dataset: Dataset, split: Split, checks: dict[str, Examples], work: Path, name: str
) -> str:
    started = time.monotonic()
    run, _ = start_run(dataset, recipe, split, work)
    alone = recipe.model_copy(update={"members": {name: recipe.members[name]}})
    network = ensemble.train(replace(run, recipe=alone))[name]
    saved: dict[str, Any] = {}
    line = f"{name:24}"
    for check, examples in checks.items():
        logits = np.concatenate(list(forward(network, examples.inputs, name)))
        saved |= {check: logits, f"{check}_labels": examples.labels}
        line += f"  {check} {np.mean(logits.argmax(1) == examples.labels):.1%}"
    np.savez(work / f"{name}.npz", **saved)
    return f"{line}  {time.monotonic() - started:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for path in ("data", "trials", "work"):
        parser.add_argument(path, type=Path)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--only", nargs="*")
    options = parser.parse_args()
    recipe = load_recipe(options.trials, ["mpp=0.495", "split.by_group=false"])
    trial = partial(run_trial, recipe, *prepare(options.data, recipe, options.work), options.work)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for done in as_completed([pool.submit(trial, name) for name in options.only or recipe.members]):
            print(done.exception() or done.result(), flush=True)


if __name__ == "__main__":
    main()
