"""The two things that `histovote train` does: publish a model, or measure a recipe over folds and repeats."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from histovote.data.labelled import LabelledTiles
from histovote.evaluation.predictions import Predictions
from histovote.evaluation.report import REPORT_FOLDER, write_report
from histovote.registry import Registry, Version
from histovote_train.assembly import Assembled, assemble
from histovote_train.config.settings import Recipe
from histovote_train.dataset import Dataset, store_dataset
from histovote_train.fitting.progress import say
from histovote_train.splitting import make_splits
from histovote_train.work_folder import workspace


@dataclass(frozen=True)
class Trained:
    version: Version | None
    metrics: dict[str, Any]
    notes: list[str]
    report: Path


def train(data: LabelledTiles, recipe: Recipe, name: str, registry: Registry, out: Path | None = None) -> Trained:
    """Publishes the next version of `name`. `out` gets a copy of its report that shows and names tiles."""
    with workspace(registry, name) as work:
        dataset = _store(data, recipe, work)
        done = assemble(name, dataset, recipe, make_splits(dataset, recipe)[0], work)
        notes = [*dataset.data.notes, *done.notes]
        report: dict[str, Any] = {"title": name, "history": done.history, "notes": notes}
        metrics = write_report(done.folder / REPORT_FOLDER, done.outcomes, **report)
        if out:
            write_report(out, done.outcomes, private=False, **report)
        about = done.card.data | {"notes": notes}
        version = registry.publish(done.folder, done.card.model_copy(update={"metrics": metrics, "data": about}))
    return Trained(version, metrics, done.notes, out or version.folder / REPORT_FOLDER)


def cross_validate(
    data: LabelledTiles, recipe: Recipe, name: str, registry: Registry, out: Path, *, folds: int | None, repeats: int
) -> Trained:
    """Trains and tests a whole model for each fold of each repeat, and reports on their pooled answers."""
    results: list[Assembled] = []
    with workspace(registry, name) as work:
        dataset = _store(data, recipe, work)
        for repeat in range(repeats):
            seeded = recipe.model_copy(update={"seed": recipe.seed + repeat})
            for fold, split in enumerate(make_splits(dataset, seeded, folds)):
                say(f"Run {len(results) + 1} of {repeats * (folds or 1)}")
                results.append(assemble(name, dataset, seeded, split, work, fold=fold, repeat=repeat))
        notes = list(dict.fromkeys(note for done in results for note in done.notes))
        pooled = Predictions.pool([done.outcomes for done in results])
        metrics = write_report(
            out, pooled, title=name, history=results[0].history, notes=[*dataset.data.notes, *notes], private=False
        )
    return Trained(None, metrics, notes, out)


def _store(data: LabelledTiles, recipe: Recipe, work: Path) -> Dataset:
    say(f"Reading {len(data):,} tiles of {', '.join(data.classes)}")
    dataset = store_dataset(data, recipe, work)
    if dataset.mpp:
        say(f"The model's tiles are {dataset.tile_size} px, at {dataset.mpp:.3g} mpp")
    else:
        say(
            f"The model's tiles are {dataset.tile_size} px, with no scale: it will resize any image to one tile, and "
            "slides will need --tile-mpp. If you know the scale, stop now and add --mpp (0.5 at 20x, 0.25 at 40x)."
        )
    if data.groups is None and data.parts is None:
        say("The tiles have no groups. If several come from one slide, the test will flatter: give --group-by.")
    return dataset
