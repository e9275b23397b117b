"""From one split to a finished model in a folder: fit, export, fit trust, and test."""

import importlib.util
import shutil
from pathlib import Path

import keras
import numpy as np

from histovote.arrays import evenly
from histovote.calibration.conformal import supported_coverage, tiles_needed
from histovote.calibration.fit import fit_trust, shortfalls
from histovote.data.duplicates.hashes import write_seen_keys
from histovote.data.splits.partition import Split
from histovote.errors import ModelError
from histovote.evaluation.scoring import score_labelled
from histovote.heads.adaptation.exemplars import exemplars_of, write_exemplars
from histovote.model.card import Card, Member
from histovote.model.model import Model
from histovote.training.dataset import Dataset, sample
from histovote.training.workflow import Assembled
from histovote_train.config.settings import Recipe
from histovote_train.fitting.baselines import with_baselines
from histovote_train.fitting.progress import say
from histovote_train.methods import find_method
from histovote_train.run import Run

_RANGE_TILES = 256
_GATE_TILES = 1000


def fit_and_export(run: Run, folder: Path) -> list[Member]:
    """Fit the recipe's networks, and write their graphs into a new folder."""
    say(f"{len(run.train):,} tiles to train on, and {len(run.validation):,} to validate")
    if warning := coverage_warning(len(run.validation), run.recipe):
        say(warning)
    networks = find_method(run.recipe.method)(run)
    shutil.rmtree(folder, ignore_errors=True)
    members = _export(run, networks, folder)
    keras.backend.clear_session()
    return members


def coverage_warning(validation_tiles: int, recipe: Recipe) -> str | None:
    """What to change, while it is still cheap to, if the model could never be `confident`."""
    coverage = recipe.coverage or supported_coverage(validation_tiles)
    if validation_tiles >= (needed := tiles_needed(coverage)):
        return None
    options = [f"--set coverage={each}" for each in (0.95, 0.9, 0.8) if tiles_needed(each) <= validation_tiles][:1]
    options.append(f"--set split.validation=SHARE, above {recipe.split.validation:g}")
    return (
        f"Warning: no answer of this model will be `confident`. {coverage * 100:g}% coverage needs {needed:,} "
        f"validation tiles, not {validation_tiles:,}. To change that, stop now and add {', or '.join(options)}."
    )


def calibrate_and_test(run: Run, dataset: Dataset, split: Split, folder: Path, card: Card) -> Assembled:
    recipe, data, tiles, labels = run.recipe, dataset.data, dataset.tiles, run.validation.labels
    say("Fitting calibration and rejection on the validation tiles")
    with Model(folder, card, "cpu") as model:
        validation, groups = tiles.view(split.validation), data.subset(split.validation).groups
        trust = fit_trust(model, validation, labels, folder, recipe.coverage, recipe.seed, groups=groups)
        write_exemplars(folder, exemplars_of(model, tiles.view(split.train), run.train.labels))
    card = card.model_copy(update={"trust": trust})
    write_seen_keys(folder, dataset.summary.keys[np.union1d(split.train, split.validation)])

    say(f"Testing on {len(split.test):,} tiles")
    with Model(folder, card, "cpu") as model:
        predictions = score_labelled(
            model,
            data.subset(split.test),
            training=(tiles.view(split.train), run.train.labels),
            grouped=bool(recipe.split.by_group),
        )
    predictions = with_baselines(predictions, run.baselines, tiles.view(split.test), card.stain)
    notes = [*split.notes, *run.notes, *shortfalls(trust, card, labels)]
    return Assembled(folder, card, predictions, notes, run.history)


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
