"""Training with a recipe that fine-tunes whole networks: fit, export, fit trust, and test."""

import importlib.util
import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from histovote.arrays import evenly
from histovote.calibration.fit import fit_trust, shortfalls, supported_coverage, tiles_needed
from histovote.data.labelled import LabelledTiles, read_labelled
from histovote.data.seen import SEEN_FILE, were_seen, write_seen_keys
from histovote.data.splits import Split
from histovote.data.tile_store import in_batches
from histovote.errors import InputError, ModelError, UsageError, spelled_setting
from histovote.evaluation.report import summarise
from histovote.evaluation.report.contents import compute_report
from histovote.evaluation.scoring import score_labelled
from histovote.heads.adaptation.exemplars import exemplars_of, write_exemplars
from histovote.imaging.stain import normalise
from histovote.model.card import Card, Member
from histovote.model.model import Model
from histovote.progress import Progress
from histovote.recipes.dataset import Dataset, sample, store_dataset
from histovote.recipes.workflow import Assembled, Trained, TrainRequest, draft_card, run_request, work_folder
from histovote.registry import Registry, Version
from histovote_train.config import External, Recipe
from histovote_train.fitting import keep_freed_memory, probabilities, say
from histovote_train.methods import find_method
from histovote_train.run import Run, start_run


def fine_tune(data: LabelledTiles, recipe: Recipe, request: TrainRequest) -> Trained:
    keep_freed_memory()
    resolved, parents = resolve_parents(recipe, request.registry)
    external = {name: read_external(settings, data.classes) for name, settings in recipe.external.items()}
    with work_folder(request.registry, request.name) as work:
        draft = work / "draft"
        with Progress() as progress:
            dataset = store_dataset(data, recipe, work, progress)

        def train_one(seeded: Recipe, split: Split, number: int) -> Assembled:
            if request.measures:
                say(f"Run {number + 1} of {request.runs}")
            for parent in parents:
                split = without_seen(split, dataset, seeded, parent)
            run = start_run(dataset, seeded.model_copy(update={"members": resolved.members}), split, work)
            card = draft_card(request.name, dataset, seeded, split, fit_and_export(run, draft), run.stain)
            for parent in parents:  # The new model has seen all that they have.
                if (parent.folder / SEEN_FILE).exists():
                    write_seen_keys(draft, np.load(parent.folder / SEEN_FILE))
            done = calibrate_and_test(run, dataset, split, draft, card)
            return done if request.measures else with_external_figures(done, external)

        return run_request(request, dataset, recipe, train_one)


_RANGE_TILES = 256
_GATE_TILES = 1000


def fit_and_export(run: Run, folder: Path) -> list[Member]:
    """Fit the recipe's networks, and write their graphs into a new folder."""
    say(f"{len(run.train):,} tiles to train on, and {len(run.validation):,} to validate")
    if warning := coverage_warning(len(run.validation), run.recipe):
        say(warning)
    networks = find_method(run.recipe.method)(run)
    if keras.backend.backend() != "tensorflow" or not importlib.util.find_spec("tf2onnx"):
        raise ModelError(
            "needs_tensorflow",
            f"The members are fitted, and kept in {run.folder.parent}. Exporting them needs TensorFlow: run the same "
            "command with KERAS_BACKEND=tensorflow, here or on a machine with a copy of that folder.",
        )
    from histovote_train.export import export_member

    shutil.rmtree(folder, ignore_errors=True)
    judged = evenly(len(run.validation), _GATE_TILES)
    tiles = {"sample": sample(run.train.inputs, _RANGE_TILES), "held_out": run.validation.inputs[judged]}
    labels, members = run.validation.labels[judged], []
    for name, network in networks.items():
        say(f"{name}: exporting to ONNX")
        member = export_member(network, name, folder, labels=labels, precisions=run.recipe.precisions, **tiles)
        members.append(member.model_copy(update={"description": f"{network.count_params():,} parameters"}))
    keras.backend.clear_session()
    return members


def coverage_warning(validation_tiles: int, recipe: Recipe) -> str | None:
    """What to change, while it is still cheap to, if the model could never be `confident`."""
    coverage = recipe.coverage or supported_coverage(validation_tiles)
    if validation_tiles >= (needed := tiles_needed(coverage)):
        return None
    within_reach = [each for each in (0.95, 0.9, 0.8) if tiles_needed(each) <= validation_tiles]
    options = [spelled_setting(f"coverage={each}") for each in within_reach[:1]]
    options.append(f"{spelled_setting('split.validation=SHARE')}, above {recipe.split.validation:g}")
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
            training=(dataset.summary.colours[split.train], run.train.labels),
            grouped=bool(recipe.split.by_group),
        )
    for name, network in run.baselines.items():
        batches = (normalise(batch, run.stain) for batch in in_batches(tiles.view(split.test)))
        answers = np.concatenate([probabilities(network, batch, name) for batch in batches])
        predictions = predictions.with_predictor(f"baseline:{name}", answers)
    notes = [*split.notes, *run.notes, *shortfalls(trust, card, labels)]
    return Assembled(folder, card, predictions, notes, run.history)


def read_external(settings: External, classes: tuple[str, ...]) -> LabelledTiles:
    data = read_labelled(Path(settings.path).expanduser(), settings.group_by)
    return (data.at_scale(settings.mpp) if settings.mpp else data).match(classes, settings.map)


def with_external_figures(done: Assembled, sets: dict[str, LabelledTiles]) -> Assembled:
    """Adds each set's figures, which choose nothing, to the card's `metrics.external`, and its caveats."""
    if not sets:
        return done
    figures = {}
    with Model(done.folder, done.card, "cpu") as model:
        for name, data in sets.items():
            say(f"Testing on {name}")
            predictions = score_labelled(model, data, skip_unreadable=True)
            figures[name] = summarise(compute_report(predictions, name, {}, (), private=True))
    added = {"external": figures, "caveats": [_sentence(name, each) for name, each in figures.items()]}
    card = done.card.model_copy(update={"metrics": done.card.metrics | added})
    return replace(done, card=card, predictions=done.predictions and replace(done.predictions, card=card))


def _sentence(name: str, figures: dict[str, Any]) -> str:
    interval, right = figures["accuracy_interval"], figures["confident_accuracy"]
    return (
        f"On {figures['tiles']:,} images of {name}, it is {figures['accuracy']:.1%} right"
        + (f" (95% interval {interval[0]:.1%} to {interval[1]:.1%})" if interval else "")
        + f". {figures['confident']:.1%} are confident"
        + ("." if right is None else f", and {right:.1%} of those are right.")
        + "".join(f" {caveat}" for caveat in figures["caveats"] if caveat.startswith("Colour alone"))
    )


_PUBLISHED_MEMBER = re.compile(r"([\w.-]+@[\w.-]+)/([\w-]+)")


def resolve_parents(recipe: Recipe, registry: Registry) -> tuple[Recipe, list[Version]]:
    """The recipe with each published member replaced by the path of its graph, and the versions that they are from."""
    members, parents = dict(recipe.members), {}
    for name, settings in recipe.members.items():
        if not (named := _PUBLISHED_MEMBER.fullmatch(settings.weights)):
            continue
        version = registry.resolve(named[1])
        graphs = {each.name: each.graphs["float32"].file for each in version.card().members if not each.encoder}
        if named[2] not in graphs:
            raise UsageError(
                "bad_recipe", f"{version} has no fine-tuned member {named[2]!r}. It has: {', '.join(graphs) or 'none'}."
            )
        members[name] = settings.model_copy(update={"weights": str(version.folder / graphs[named[2]])})
        parents[str(version)] = version
    return recipe.model_copy(update={"members": members}), list(parents.values())


def without_seen(split: Split, dataset: Dataset, recipe: Recipe, parent: Version) -> Split:
    """Leaves out the validation and test tiles that the parent may have trained on, whose answers would be too good."""
    unseen = ~were_seen(parent.folder, dataset.summary.keys)
    card, stated = parent.card(), recipe.model_dump(mode="json")
    same_data = card.data.get("fingerprint") == dataset.fingerprint
    if same_data and unseen[split.test].all() and all(card.recipe.get(key) == stated[key] for key in ("seed", "split")):
        return split  # It is the parent's own split, so the validation tiles only calibrated it.
    validation, test = (part[unseen[part]] for part in (split.validation, split.test))
    if not (len(validation) and len(test)):
        raise InputError(
            "cannot_split",
            f"{parent} has already seen every validation tile or every test tile. Add new tiles, keep the seed and "
            "the split that it was trained with, or start from weights=imagenet.",
        )
    lost = len(split.validation) + len(split.test) - len(validation) - len(test)
    notes = [f"{lost:,} validation and test tiles were left out, since {parent} has seen them."] if lost else []
    return replace(split, validation=validation, test=test, notes=(*split.notes, *notes))
