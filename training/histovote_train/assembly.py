"""From one split to a finished model in a folder: fit, export, fit trust, and test."""

import importlib.util
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from histovote.arrays import evenly
from histovote.calibration.fit import fit_trust, shortfalls
from histovote.data.duplicates.hashes import write_seen
from histovote.data.splits.partition import Split
from histovote.errors import ModelError
from histovote.evaluation.predictions import Predictions
from histovote.evaluation.scoring import score_labelled
from histovote.model.card import Card, Member
from histovote.model.model import Model
from histovote_train.config.settings import Recipe
from histovote_train.dataset import Dataset, sample, start_run
from histovote_train.fitting.baselines import with_baselines
from histovote_train.fitting.checkpoint import History
from histovote_train.fitting.progress import say
from histovote_train.methods import find_method
from histovote_train.run import Run
from histovote_train.splitting import coverage_warning

_RANGE_TILES = 256
_GATE_TILES = 1000


@dataclass(frozen=True, eq=False)
class Assembled:
    folder: Path
    card: Card
    outcomes: Predictions
    """On the split's test tiles, at the precision that a CPU serves."""
    history: dict[str, History]
    notes: list[str]


def assemble(
    name: str, dataset: Dataset, recipe: Recipe, split: Split, work: Path, *, fold: int = 0, repeat: int = 0
) -> Assembled:
    say(f"{len(split.train):,} tiles to train on, {len(split.validation):,} to validate, {len(split.test):,} to test")
    if warning := coverage_warning(len(split.validation), recipe):
        say(warning)
    run, stain = start_run(dataset, recipe, split, work)
    networks = find_method(recipe.method)(run)

    folder = work / "draft"
    shutil.rmtree(folder, ignore_errors=True)
    card = Card(
        name=name,
        classes=list(run.classes),
        tile_size=run.tile_size,
        mpp=dataset.mpp,
        image_mpp=dataset.image_mpp,
        stain=stain,
        members=_export(run, networks, folder),
        fusion=recipe.fusion,
        recipe=_without_folders(recipe.model_dump(mode="json", exclude={"credit"})),
        data=_describe(dataset, split, recipe),
    )
    keras.backend.clear_session()

    data, tiles = dataset.data, dataset.tiles
    say("Fitting calibration and rejection on the validation tiles")
    with Model(folder, card, "cpu") as model:
        labels = run.validation.labels
        trust = fit_trust(model, tiles.view(split.validation), labels, folder, recipe.coverage, recipe.seed)
    card = card.model_copy(update={"trust": trust})
    write_seen(folder, tiles.view(np.union1d(split.train, split.validation)))

    say("Testing")
    with Model(folder, card, "cpu") as model:
        outcomes = score_labelled(
            model,
            data.subset(split.test),
            training=(tiles.view(split.train), run.train.labels),
            grouped=bool(recipe.split.by_group),
            fold=fold,
            repeat=repeat,
        )
    outcomes = with_baselines(outcomes, run.baselines, tiles.view(split.test), stain)
    notes = [*split.notes, *run.notes, *shortfalls(trust, card, labels)]
    return Assembled(folder, card, outcomes, run.history, notes)


def _export(run: Run, networks: dict[str, keras.Model], folder: Path) -> list[Member]:
    if keras.backend.backend() != "tensorflow" or not importlib.util.find_spec("tf2onnx"):
        raise ModelError(
            "needs_tensorflow",
            f"The members are fitted, and kept in {run.folder.parent}. Exporting them needs TensorFlow: run the same "
            "command with KERAS_BACKEND=tensorflow, here or on a machine with a copy of that folder.",
        )
    from histovote_train.export import export_member

    judged = evenly(len(run.validation), _GATE_TILES)
    tiles = {"sample": sample(run.train.inputs, _RANGE_TILES), "held_out": run.validation.inputs[judged]}
    labels, members = run.validation.labels[judged], []
    for name, network in networks.items():
        say(f"{name}: exporting to ONNX")
        member = export_member(network, name, folder, labels=labels, precisions=run.recipe.precisions, **tiles)
        members.append(member.model_copy(update={"description": f"{network.count_params():,} parameters"}))
    return members


def _describe(dataset: Dataset, split: Split, recipe: Recipe) -> dict[str, Any]:
    data = dataset.data
    return {
        "fingerprint": dataset.fingerprint,
        "credit": recipe.credit,
        "tiles": {"train": len(split.train), "validation": len(split.validation), "test": len(split.test)},
        "classes": dict(zip(data.classes, np.bincount(data.labels).tolist(), strict=True)),
        "groups": data.groups and len(set(data.groups)),
    }


def _without_folders(value: Any) -> Any:
    """A card travels, so it names the files that a recipe used, and not where they lay."""
    if isinstance(value, dict):
        return {key: _without_folders(each) for key, each in value.items()}
    is_path = isinstance(value, str) and Path(value).name != value and os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111
    return Path(value).name if is_path else value
