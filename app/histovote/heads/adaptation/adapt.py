"""Adapting a published model with a few labelled tiles, which may add classes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeInt

from histovote.arrays import Indices, Pixels, evenly
from histovote.calibration.fit import fit_calibration, shortfalls
from histovote.calibration.ood import extend_novelty
from histovote.calibration.recalibrate import copy_version, next_card, origin_of
from histovote.data.class_names import class_name, normalise_name
from histovote.data.grouping import group_numbers
from histovote.data.labelled import LabelledTiles
from histovote.data.seen import SEEN_FILE, were_seen, write_seen_keys
from histovote.data.tile_store import DiskArray, fingerprint, in_batches
from histovote.errors import HistovoteError, InputError, spelled
from histovote.evaluation.scoring import tile_properties
from histovote.heads.adaptation.correction import Tiles, fit_correction
from histovote.heads.adaptation.effect import Effect, measure_effect
from histovote.heads.adaptation.exemplars import choose_exemplars, read_exemplars, write_exemplars
from histovote.heads.folds import assign_folds, fold_notes, out_of_fold_predictions, row_batches
from histovote.heads.head import Head
from histovote.heads.views import count_views, in_views
from histovote.model.card import Card, Correction, named_as_glass
from histovote.model.members import Encoded, corrected_members
from histovote.model.model import Model
from histovote.model.ood import probe_scores, read_probes, stain_penalty
from histovote.model.scores import Scorer, Scores
from histovote.model.trust import Trust
from histovote.model.verdicts import judge
from histovote.progress import Progress, Status
from histovote.recipes.dataset import SEARCHING, Dataset, store_at_scale
from histovote.recipes.workflow import Assembled, Trained, TrainRequest, publish, work_folder
from histovote.records import Record
from histovote.registry import Registry, Version
from histovote.runtime.tables import join, take
from histovote.slides.readers.find import find_scenes
from histovote.slides.readers.open import open_slide
from histovote.slides.tiling import tile_slide
from histovote.slides.training_tiles.training_set import slides_of

_MOST_IMAGES = 600
_MOST_UNTOUCHED, _MOST_SLIDES = 4000, 10
_FOLDS = 5
_HIGHEST_LIMIT = 0.9
"""Tissue scores about 0 on the rejection probes and other textures about 1, which must stay rejected."""


class AdaptSettings(Record):
    """What `--set` can change beside `--from`."""

    coverage: Annotated[float, Field(gt=0, lt=1)] | None = None
    """If it is given, the model is calibrated again, on the new tiles."""
    seed: NonNegativeInt = 0
    class_descriptions: dict[str, str] = Field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Adapted:
    version: Version
    trained: Trained
    classes: list[str]
    """The earlier model's classes, then the new ones. The arrays below have a place in this list for each tile."""
    labels: Indices
    before: Indices
    """The earlier model's likeliest class."""
    after: Indices
    """The likeliest class when the tile's fold was held back from the adaptation."""
    effect: Effect


def adapt(
    model: Model,
    data: LabelledTiles,
    request: TrainRequest,
    settings: AdaptSettings,
    mapping: Mapping[str, str],
    slides: Sequence[Path] = (),
) -> Adapted:
    """Adapt with labelled images. `mapping` renames their classes first. The notes end with the effect, whose
    areas are measured on `slides`, or else on those that the tiles were cut from.
    """
    data = _in_classes_of(model, data, mapping)
    with work_folder(request.registry, request.name) as work, Progress() as progress:
        dataset = store_at_scale(data, model.card.tile_size, model.card.mpp, work, progress, model.card.image_mpp)
        untouched = _sampled(model, slides, progress)
        with suppress(HistovoteError):  # Such as for want of a scale. The user did not ask for these slides.
            untouched = untouched or _sampled(model, slides_of(data.root)[-_MOST_SLIDES:], progress)
        done = _adapt(model, dataset, request, settings, untouched, work, progress)
    # Where there are figures, the warnings end them.
    warnings = [] if done.trained.predictions else [f"Warning: {each}" for each in done.effect.warnings]
    table = done.effect.table("the slides'" if untouched else "the labelled")
    if not untouched:
        table.append(
            f"The model has learnt those tiles. To measure the change to a whole map, add {spelled('slides')}."
        )
    return replace(done, trained=replace(done.trained, notes=[*done.trained.notes, *table, *warnings]))


def _sampled(model: Model, slides: Sequence[Path], progress: Progress) -> list[Encoded]:
    """Tiles from all over each slide."""
    if slides and not model.card.mpp:
        raise InputError("no_mpp", "The model has no scale, so its areas on slides can't be measured.")
    scenes, batches = [scene for path in slides for scene in find_scenes(path)], list[Encoded]()
    for scene in scenes:
        with open_slide(scene.path, None, model.card.mpp or 0, scene.number) as slide:
            tiling = tile_slide(slide, model.card.tile_size, model.card.mpp or 0)
            rows = evenly(len(tiling), _MOST_UNTOUCHED // len(scenes) + 1)
            progress.step(f"Reading {scene.path.name}")
            batches += [model.encode(tiling.read(batch)) for batch in row_batches(rows) if len(batch)]
    return batches


def adapt_tiles(
    model: Model,
    tiles: Pixels,
    labels: Sequence[str],
    registry: Registry,
    name: str,
    *,
    groups: Sequence[str] | None = None,
    untouched: Encoded | None = None,
    callback: Callable[[Status], object] | None = None,
) -> Adapted:
    """Adapt with `[N,T,T,3]` tiles at the model's size and scale, and publish the next version of `name`.

    A label that the model lacks becomes a new class. Tiles with the same group are held back together, and "" is
    for an unknown one. `untouched` is what `Model.encode` made of the slides' other tiles: they help to keep
    the other classes, and the effect is measured on them. `callback` gets the progress, and may raise to stop the run.
    """
    side = model.card.tile_size
    if not len(labels) or tiles.dtype != np.uint8 or tiles.shape != (len(labels), side, side, 3):
        raise InputError("bad_pixels", f"Adapting needs a uint8 tile of {side} px for each of one or more labels.")
    if not all(map(normalise_name, labels)):
        raise InputError("bad_label", "A class needs a name.")
    names, places = np.unique(labels, return_inverse=True)
    paths = tuple(Path(f"tile-{number}") for number in range(len(labels)))
    given = tuple(groups) if groups is not None and any(groups) else None
    data = LabelledTiles(paths, places, tuple(names.tolist()), groups=given)
    data = _in_classes_of(model, data, {})
    count = len(untouched[model.needs[0]]) if untouched else 0
    others = [take(dict(untouched), evenly(count, _MOST_UNTOUCHED))] if untouched and count else []
    with work_folder(registry, name) as work, Progress(callback=callback, quiet=True) as progress:
        stored = DiskArray.write(work, [tiles])
        summary = tile_properties(in_batches(stored), progress=progress.step(SEARCHING, len(data)))
        dataset = Dataset(data, stored, summary, model.card.mpp, fingerprint(data, stored))
        return _adapt(model, dataset, TrainRequest(name, registry), AdaptSettings(), others, work, progress)


def _in_classes_of(model: Model, data: LabelledTiles, mapping: Mapping[str, str]) -> LabelledTiles:
    """With the model's classes, then those of the data that it lacks."""
    known = {spelling(name) for name in model.classes for spelling in (normalise_name, class_name)}
    renamed = {spelling(ours): theirs for ours, theirs in mapping.items() for spelling in (normalise_name, class_name)}
    names = (
        normalise_name(renamed.get(normalise_name(data.classes[label]), data.classes[label]))
        for label in np.unique(data.labels)
    )
    return data.match([*model.classes, *dict.fromkeys(name for name in names if name not in known)], mapping)


def _adapt(
    model: Model,
    dataset: Dataset,
    request: TrainRequest,
    settings: AdaptSettings,
    untouched: Sequence[Encoded],
    work: Path,
    progress: Progress,
) -> Adapted:
    parent, data, labels = model.card, dataset.data, dataset.data.labels
    if unknown := [name for name in settings.class_descriptions if name not in data.classes]:
        listed = ", ".join(data.classes)
        raise InputError("unknown_class", f"{unknown[0]!r} has a description, but is not one of {listed}.")
    views = count_views(len(data), _MOST_IMAGES)
    advance = progress.step("Running the model", len(data) * views)

    def encoded() -> Iterator[Encoded]:
        for batch in in_views(dataset.tiles, views, recolour=False):
            yield model.encode(batch)
            advance(len(batch))

    viewed = Tiles.store(model, encoded(), work)
    tiles = viewed[::views]

    progress.step("Learning from the tiles")
    groups = group_numbers(data.groups) if data.groups else None
    folds = assign_folds(labels, dataset.summary.copies, groups, _FOLDS, settings.seed)
    old, kept = tiles.answers, read_exemplars(model.folder, tiles.widths)
    others = Tiles.store(model, untouched, work) if untouched else tiles[:0]
    head, of_exemplars = fit_correction(viewed, labels, folds, kept, others, work)

    folder, chosen, notes = copy_version(model, work / "draft"), choose_exemplars(labels), list[str]()
    card = _corrected_card(model, dataset, request.name, settings)
    head.write(folder / card.corrections[-1].file, "tile")
    write_exemplars(folder, kept.joined(tiles[chosen].as_exemplars(labels[chosen])))
    if card.trust:
        slides = None if groups is None else groups[chosen]
        trust = _accepting(card.trust, tiles[chosen], labels[chosen], slides, folder, notes)
        card = card.model_copy(update={"trust": trust})
    scores = _scores(folder, card, tiles, head, folds.of_tile)
    if settings.coverage:
        rejection, scale = (card.trust.rejection, card.trust.scale) if card.trust else (None, None)
        trust = fit_calibration(scores, labels, card.fusion, settings.coverage, rejection, scale)
        card = card.model_copy(update={"trust": trust.model_copy(update={"cascade": None})})
        notes += shortfalls(trust, card, labels)

    compared = others if untouched else tiles
    new = judge(scores, card.fusion, card.trust).labels
    before = model.judge(_scores(model.folder, parent, compared))
    after = judge(_scores(folder, card, compared, head), card.fusion, card.trust)
    effect = measure_effect(card.classes, (labels, old, new), (kept.labels, of_exemplars), before, after)
    card = card.model_copy(update={"metrics": {"effect": effect.model_dump(), "caveats": effect.warnings}})

    progress.step("Publishing")
    origin, added = card.data["adaptations"][-1]["from"], card.classes[len(parent.classes) :]
    notes[:0] = [
        f"Adapted from {origin} with {len(data):,} tiles." + (f" New: {', '.join(added)}." if added else ""),
        f"It classifies {np.mean(new == labels):.1%} of them correctly when they are held back, and {origin} "
        f"{np.mean(old == labels):.1%}.",
    ]
    if seen := int(were_seen(model.folder, dataset.summary.keys).sum()):
        notes.append(f"{origin} had already learnt from {seen:,} of them, so these figures are high.")
    if rejected := np.count_nonzero(scores.rejections):
        notes.append(f"The model rejects {rejected:,} of these tiles, as blank, blurred or unlike H&E tissue.")
    if not len(kept.labels):
        notes.append(f"{origin} holds no exemplars, so harm to other tissue was not measured. Test it on other slides.")
    # `calibrate` keeps a second list, of training tiles alone.
    for place in (folder, *(file.parent for file in folder.glob(f"*/{SEEN_FILE}"))):
        write_seen_keys(place, dataset.summary.keys)
    predictions = None
    if folds.count > 1:
        rows, grouped = np.arange(len(data)), groups is not None
        predictions = out_of_fold_predictions(card, dataset, rows, scores, folds, grouped, bool(settings.coverage))
        notes += fold_notes(folds, card.classes)
    trained = publish(request, Assembled(folder, card, predictions, notes), data.notes)
    assert trained.version
    return Adapted(trained.version, trained, card.classes, labels, old, new, effect)


def _corrected_card(model: Model, dataset: Dataset, name: str, settings: AdaptSettings) -> Card:
    """It keeps the model's calibration, but not its cascade, since a correction needs every member."""
    parent, data = model.card, dataset.data
    added, step = list(data.classes[len(parent.classes) :]), origin_of(model, len(data), dataset.fingerprint)
    taught = [data.classes[label] for label in np.unique(data.labels)]
    correction = Correction(file=f"correction-{len(parent.corrections) + 1}.onnx", labels=taught, added=len(added))
    summary = f"Adapted from {step['from']} with {len(data):,} labelled tiles of {', '.join(taught)}"
    return next_card(
        parent,
        name=name,
        classes=data.classes,
        glass_classes=parent.glass_classes + named_as_glass(added),
        ordinal=parent.ordinal and not added,
        class_descriptions=parent.class_descriptions | settings.class_descriptions,
        corrections=[*parent.corrections, correction],
        trust=parent.trust and parent.trust.model_copy(update={"cascade": None}),
        recipe=parent.recipe | {"summary": summary},
        data=parent.data | {"adapted": summary, "adaptations": [*parent.data.get("adaptations", []), step]},
    )


def _accepting(
    trust: Trust, tiles: Tiles, labels: Indices, groups: Indices | None, folder: Path, notes: list[str]
) -> Trust:
    """With rejection loosened where it would refuse a class of these tiles, and their tissue no longer unknown."""
    if not (rejection := trust.rejection):
        return trust
    features, stats, changes = tiles.features(), tiles.stats, dict[str, object]()
    classes = [labels == label for label in np.unique(labels)]
    if any(stats.blank[rows].mean() > 0.5 for rows in classes):
        changes["min_marks"] = None
    if rejection.novelty:
        tissue = take(features, ~stats.blank)
        known = None if groups is None else group_numbers(groups[~stats.blank])
        changes["novelty"] = extend_novelty(rejection.novelty, tissue, known, folder)
    if probes := rejection.probes:
        weights = read_probes(folder / probes.file)
        outlier_scores = probe_scores(weights, {member: features[member] for member in weights})
        totals = np.where(stats.blank, 0, outlier_scores + stain_penalty(stats, rejection))
        needed = min(max(float(np.quantile(totals[rows], 0.9)) for rows in classes), _HIGHEST_LIMIT - 0.1)
        if needed > probes.limit:
            changes["probes"] = probes.model_copy(update={"limit": needed + 0.1})
            notes.append("Rejection of unfamiliar textures was loosened, so that tiles like these pass.")
    return trust.model_copy(update={"rejection": rejection.model_copy(update=changes)})


def _scores(folder: Path, card: Card, tiles: Tiles, head: Head | None = None, fits: Indices | None = None) -> Scores:
    """What the version in `folder` makes of the tiles. `head` is its last correction's, and `fits` each tile's fit."""
    scorer, parts = Scorer(folder, card), []
    for rows in row_batches(np.arange(len(tiles.members))):
        part = tiles[rows]
        members = part.members
        if head:
            shares = head.probabilities(part.inputs[:], -1 if fits is None else fits[rows])
            members = corrected_members(card, card.corrections[-1], members, shares)
        outputs = [{"probabilities": members[:, n], "features": values} for n, values in part.features().items()]
        parts.append(scorer.from_outputs(outputs, part.stats))
    return join(parts)
