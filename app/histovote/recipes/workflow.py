"""A training run: it publishes a model, or measures a recipe over folds and repeats."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from filelock import FileLock, Timeout

from histovote.data.splits import Split
from histovote.errors import UsageError
from histovote.evaluation.outcome import Evaluation
from histovote.evaluation.predictions import Predictions
from histovote.evaluation.report import REPORT_FOLDER, write_report
from histovote.files import writing
from histovote.imaging.stain import StainTarget
from histovote.model.card import Card, Member, named_as_glass
from histovote.model.image_stats import image_stats
from histovote.model.model import Model
from histovote.recipes.dataset import Dataset, make_splits, sample
from histovote.recipes.recipe import BaseRecipe
from histovote.registry import Registry, Version

_Recipe = TypeVar("_Recipe", bound=BaseRecipe)


@dataclass(frozen=True)
class TrainRequest:
    """What to do with a recipe. With `folds` or `repeats` it is measured, and nothing is published."""

    name: str
    registry: Registry
    out: Path | None = None
    """Gets a report that shows and names tiles."""
    folds: int | None = None
    repeats: int | None = None

    @property
    def measures(self) -> bool:
        return bool(self.folds or self.repeats)

    @property
    def runs(self) -> int:
        return (self.folds or 1) * (self.repeats or 1)


@dataclass(frozen=True, eq=False)
class Assembled:
    """A finished model in a folder."""

    folder: Path
    card: Card
    predictions: Predictions | None
    """For tiles that it did not learn from, at the precision that a CPU serves."""
    notes: list[str]
    history: Mapping[str, Sequence[Mapping[str, float]]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Trained(Evaluation):
    """A new version, with its figures on tiles that it did not learn from."""

    version: Version | None
    """None after `folds` or `repeats`, which only measure."""

    @cached_property
    def model(self) -> Model:
        return self._made().open()

    def publish(self, name: str, registry: str | os.PathLike[str] | None = None) -> Version:
        """Add the model to a registry, as the next version of `name`."""
        made = self._made()
        return Registry(registry).publish(made.folder, made.any_card().model_copy(update={"name": name}))

    def _made(self) -> Version:
        if not self.version:
            raise UsageError("no_model", "A run with folds or repeats measures a recipe, and makes no model.")
        return self.version


def run_request(
    request: TrainRequest, dataset: Dataset, recipe: _Recipe, assemble: Callable[[_Recipe, Split, int], Assembled]
) -> Trained:
    """`assemble(recipe, split, run)` trains and tests one model. Runs are numbered from 0."""
    if not request.measures:
        return publish(request, assemble(recipe, make_splits(dataset, recipe)[0], 0), dataset.data.notes)
    results: list[Assembled] = []
    parts: list[Predictions] = []
    for repeat in range(request.repeats or 1):
        seeded = recipe.model_copy(update={"seed": recipe.seed + repeat})
        for fold, split in enumerate(make_splits(dataset, seeded, request.folds)):
            results.append(assemble(seeded, split, len(results)))
            if part := results[-1].predictions:
                parts.append(replace(part, folds=part.folds + fold, repeats=part.repeats + repeat))
    notes = list(dict.fromkeys(note for done in results for note in done.notes))
    report: dict[str, Any] = {
        "title": request.name,
        "history": results[0].history,
        "notes": [*dataset.data.notes, *notes],
    }
    pooled = Predictions.pool(parts)
    metrics = write_report(request.out, pooled, private=False, **report)
    return Trained(request.name, metrics, notes, request.out, pooled, version=None)


def publish(request: TrainRequest, done: Assembled, data_notes: Sequence[str] = ()) -> Trained:
    """Add the model, with its report, as the next version of the request's name."""
    notes, metrics = [*data_notes, *done.notes], {}
    if done.predictions:
        report: dict[str, Any] = {"title": request.name, "history": done.history, "notes": notes}
        metrics = write_report(done.folder / REPORT_FOLDER, done.predictions, **report)
        metrics["caveats"] += done.card.metrics.get("caveats", [])
        if request.out:
            write_report(request.out, done.predictions, private=False, **report)
    card = done.card.model_copy(
        update={"metrics": done.card.metrics | metrics, "data": done.card.data | {"notes": notes}}
    )
    version = request.registry.publish(done.folder, card)
    folder = (request.out or version.folder / REPORT_FOLDER) if metrics else None
    return Trained(str(version), card.metrics, done.notes, folder, done.predictions, version=version)


def draft_card(
    name: str, dataset: Dataset, recipe: BaseRecipe, split: Split, members: list[Member], stain: StainTarget | None
) -> Card:
    """The card of a newly trained model, still without trust."""
    data = dataset.data
    return Card(
        name=name,
        classes=list(data.classes),
        glass_classes=_glass_classes(dataset),
        ordinal=data.ordinal,
        organ=recipe.organ,
        class_descriptions=recipe.class_descriptions,
        tile_size=dataset.tile_size,
        mpp=dataset.mpp,
        image_mpp=dataset.image_mpp,
        stain=stain,
        members=members,
        fusion=recipe.fusion,
        recipe=_without_folders(recipe.model_dump(mode="json", exclude={"credit", "organ", "class_descriptions"})),
        data={
            "fingerprint": dataset.fingerprint,
            "credit": recipe.credit,
            "tiles": {"train": len(split.train), "validation": len(split.validation), "test": len(split.test)},
            "classes": {name: int(np.sum(data.labels == label)) for label, name in enumerate(data.classes)},
            "groups": data.groups and len(set(data.groups)),
        },
    )


def _glass_classes(dataset: Dataset) -> list[str]:
    """Those whose tiles are nearly all blank, as only some of fat's are, or whose name says so."""
    found = []
    for label, name in enumerate(dataset.data.classes):
        rows = np.flatnonzero(dataset.data.labels == label)
        tiles = sample(dataset.tiles.view(rows), 64)
        if named_as_glass([name]) or (len(rows) and image_stats(tiles, blank_only=True).blank.mean() > 0.8):
            found.append(name)
    return found


def _without_folders(value: Any) -> Any:
    """A card is shared with others, so it names the files that a recipe used, and not where they lay."""
    if isinstance(value, dict):
        return {key: _without_folders(each) for key, each in value.items()}
    is_path = isinstance(value, str) and Path(value).name != value and os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111
    return Path(value).name if is_path else value


RUNS_FOLDER = ".runs"


@contextmanager
def work_folder(registry: Registry, name: str) -> Iterator[Path]:
    """Gone once the run succeeds. After a failure it keeps the checkpoints, but no copy of the tiles."""
    registry.check_publishable(name)
    folder = registry.root / RUNS_FOLDER / name
    with writing(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            lock = FileLock(folder.parent / f".{name}.lock").acquire(blocking=False)
        except Timeout as error:
            raise UsageError("busy", f"Another run is training {name}.", "name", "Wait, or use another {}.") from error
        with lock:
            yield folder
            shutil.rmtree(folder)
