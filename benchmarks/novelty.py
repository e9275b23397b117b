"""Whether a model notices tissue that it never saw, and what that costs on its own.

    python -m benchmarks.novelty DATA SLIDE... [--folds 3] [--merge grade3,grade4]

DATA is labelled tiles with their slides. For each fold, the default recipe is trained on the other slides. Each
held-out slide's tiles are then judged together, and so is each SLIDE, an image of other tissue that is cut into tiles.
"""

import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import tifffile

import histovote
from benchmarks.measure import table
from histovote.arrays import Pixels
from histovote.data.grouping import group_numbers
from histovote.data.labelled import read_labelled
from histovote.data.splits import fold_numbers
from histovote.imaging.decode import read_image
from histovote.imaging.resample import resize
from histovote.model.model import Model
from histovote.model.scores import Scores
from histovote.runtime.tables import join


def tiles_of(path: Path, side: int) -> Pixels:
    """The slide's tiles at its own scale, where at least a quarter is not glass."""
    pixels = tifffile.imread(path)
    tops, lefts = (range(0, length - side + 1, side) for length in pixels.shape[:2])
    tiles = np.stack([pixels[top : top + side, left : left + side] for top in tops for left in lefts])
    return np.asarray(tiles[(tiles[..., 1] < 210).mean((1, 2)) > 0.25])


def scored(model: Model, tiles: Pixels, cascade: bool = False) -> Scores:
    return join([model.score(tiles[start : start + 32], cascade) for start in range(0, len(tiles), 32)])


def counts(model: Model, scores: Scores) -> list[int]:
    """Slides, those reported as unlike, tiles, and those confident: unchecked, checked alone, checked as a slide."""
    whole, reason = model.judge_slide(scores)
    judged = model.judge(replace(scores, novelty=None)), model.judge(scores), whole
    return [1, bool(reason), len(scores), *((each.verdicts == "confident").sum() for each in judged)]


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("slides", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--folds", default=3)
@click.option("--merge", default="", help="Classes to count as one.")
def main(data: Path, slides: tuple[Path, ...], folds: int, merge: str) -> None:
    labelled = read_labelled(data)
    if not labelled.groups:
        raise click.UsageError("DATA must say which slide each tile is from.")
    groups = group_numbers(labelled.groups)
    found: dict[str, list[list[int]]] = defaultdict(list)
    fold_of = fold_numbers(labelled.labels, groups, folds, "novelty")
    with tempfile.TemporaryDirectory() as registry:
        for fold in range(folds):
            known, held = labelled.subset(np.flatnonzero(fold_of != fold)), np.flatnonzero(fold_of == fold)
            names = [known.classes[label] for label in known.labels]
            names = [merge if name in merge.split(",") else name for name in names]
            model = histovote.train(known.paths, labels=names, groups=known.groups, registry=registry).model
            side = model.card.tile_size
            own = scored(model, np.stack([resize(read_image(labelled.paths[n]).pixels, side, side) for n in held]))
            found["Its own held-out slides"] += [counts(model, own[groups[held] == n]) for n in np.unique(groups[held])]
            for slide in slides:
                tiles = tiles_of(slide, side)
                found[slide.name].append(counts(model, scored(model, tiles)))
                if not fold:
                    found[f"{slide.name}, with the cascade"].append(counts(model, scored(model, tiles, cascade=True)))
    totals = {name: np.sum(rows, axis=0) for name, rows in found.items()}
    header = ["Slides", "Judged", "Reported", "Tiles", "Confident, unchecked", "Tile by tile", "As a slide"]
    print(table(header, ([name, *map(str, n[:3]), *(f"{c / n[2]:.1%}" for c in n[3:])] for name, n in totals.items())))


if __name__ == "__main__":
    main()
