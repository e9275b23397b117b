"""Adapting a published model with a few labelled tiles, which may add classes."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeInt

from histovote.arrays import Floats, Indices, Pixels
from histovote.calibration.fit import shortfalls
from histovote.data.class_names import class_name, normalise_name
from histovote.data.duplicates.hashes import SEEN_FILE, were_seen, write_seen_keys
from histovote.data.grouping import group_numbers
from histovote.data.labelled import LabelledTiles
from histovote.data.tile_store import DiskArray, fingerprint, in_batches, stored_image_stats
from histovote.errors import InputError
from histovote.evaluation.report import REPORT_FOLDER
from histovote.evaluation.tile_properties import tile_properties
from histovote.heads.adaptation.exemplars import Exemplars, choose_exemplars, read_exemplars, write_exemplars
from histovote.heads.adaptation.kernel_head import KernelHead, Prior, fit_kernel_head
from histovote.heads.adaptation.trust import adapt_trust
from histovote.heads.folds import assign_folds
from histovote.heads.out_of_fold import fold_notes, out_of_fold_predictions
from histovote.heads.views import count_views, in_views
from histovote.imaging.stain import normalise
from histovote.model.card import CARD_FILE, Card
from histovote.model.fusion import floored_log
from histovote.model.model import Model
from histovote.progress import Advance, Progress, Status
from histovote.records import Record
from histovote.registry import Registry, Version
from histovote.registry.contents import copy_files
from histovote.registry.graphs import read_graph
from histovote.training.dataset import SEARCHING, Dataset, store_at_scale
from histovote.training.work_folder import work_folder
from histovote.training.workflow import Assembled, Trained, TrainRequest, publish

_MOST_IMAGES = 600
_FOLDS = 5
_RUNNING, _FITTING, _PUBLISHING = "Running the model", "Learning from the tiles", "Publishing"


class AdaptSettings(Record):
    """What `--set` can change beside `--from`."""

    coverage: Annotated[float, Field(gt=0, lt=1)] | None = None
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


def adapt(
    model: Model, data: LabelledTiles, request: TrainRequest, settings: AdaptSettings, mapping: Mapping[str, str]
) -> Adapted:
    """Adapt with labelled images. `mapping` renames their classes first."""
    data = _in_classes_of(model, data, mapping)
    with work_folder(request.registry, request.name) as work, Progress() as progress:
        dataset = store_at_scale(data, model.card.tile_size, model.card.mpp, work, progress, model.card.image_mpp)
        return _adapt(model, dataset, request, settings, work, progress)


def adapt_tiles(
    model: Model,
    tiles: Pixels,
    labels: Sequence[str],
    registry: Registry,
    name: str,
    *,
    groups: Sequence[str] | None = None,
    callback: Callable[[Status], object] | None = None,
) -> Adapted:
    """Adapt with `[N,T,T,3]` tiles at the model's size and scale, and publish the next version of `name`.

    A label that the model lacks becomes a new class. Tiles with the same group are held back together. `callback`
    gets the progress, and may raise to stop the run.
    """
    side = model.card.tile_size
    if not len(labels) or tiles.dtype != np.uint8 or tiles.shape != (len(labels), side, side, 3):
        raise InputError("bad_pixels", f"Adapting needs a uint8 tile of {side} px for each of one or more labels.")
    if not all(map(normalise_name, labels)):
        raise InputError("bad_label", "A class needs a name.")
    names, places = np.unique(labels, return_inverse=True)
    paths = tuple(Path(f"tile-{number}") for number in range(len(labels)))
    data = LabelledTiles(paths, places, tuple(names.tolist()), groups=None if groups is None else tuple(groups))
    data = _in_classes_of(model, data, {})
    with work_folder(registry, name) as work, Progress(callback=callback, quiet=True) as progress:
        stored = DiskArray.write(work / "tiles.npy", [tiles])
        summary = tile_properties(in_batches(stored), progress=progress.step(SEARCHING, len(data)))
        dataset = Dataset(data, stored, summary, model.card.mpp, fingerprint(data, stored))
        return _adapt(model, dataset, TrainRequest(name, registry), AdaptSettings(), work, progress)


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
    model: Model, dataset: Dataset, request: TrainRequest, settings: AdaptSettings, work: Path, progress: Progress
) -> Adapted:
    parent, data, labels = model.card, dataset.data, dataset.data.labels
    classes, added = list(data.classes), data.classes[len(parent.classes) :]
    if unknown := [name for name in settings.class_descriptions if name not in classes]:
        raise InputError("unknown_class", f"{unknown[0]!r} has a description, but is not one of {', '.join(classes)}.")
    views = count_views(len(data), _MOST_IMAGES)
    before, features, with_features = _run(
        model, dataset.tiles, views, work, progress.step(_RUNNING, len(data) * views)
    )

    advance = progress.step(_FITTING, len(features), "members")
    groups = group_numbers(data.groups) if data.groups else None
    folds = assign_folds(labels, dataset.summary.copies, groups, _FOLDS, settings.seed)
    fits, kept = [], read_exemplars(model.folder).not_replaced_by(labels)
    for member, own in enumerate(features):
        prior = Prior.of(len(parent.classes), len(classes), parent.members[member].abstains)
        exemplars = (kept.features[member], kept.labels) if member in kept.features else None
        fits.append(fit_kernel_head(own, before[:, member], labels, folds, prior, exemplars, work / "kernel.npy"))
        advance(1)

    progress.step(_PUBLISHING)
    steps = parent.data.get("adaptations", [])
    folder = _write_members(model, [head for head, _ in fits], len(steps), work / "draft")
    stats = stored_image_stats(dataset.tiles)
    plain = [each.view(slice(0, None, views)) for each in features]
    chosen = choose_exemplars(labels)
    own_features = {member: plain[member][chosen] for member in with_features}
    write_exemplars(folder, kept.joined(Exemplars(labels[chosen], own_features)))
    trust, scores, notes = adapt_trust(
        model, np.stack([each for _, each in fits], axis=1), plain, stats, labels, settings.coverage
    )
    origin = {"from": f"{parent.name}@{parent.version}", "digest": model.digest, "tiles": len(data)}
    card = Card.model_validate(
        parent.model_dump(exclude={"created", "files", "version", "metrics"})
        | {
            "name": request.name,
            "classes": classes,
            "ordinal": parent.ordinal and not added,
            "class_descriptions": parent.class_descriptions | settings.class_descriptions,
            "trust": trust,
            "data": parent.data | {"adaptations": [*steps, origin | {"fingerprint": dataset.fingerprint}]},
        }
    )
    seen = int(were_seen(model.folder, dataset.summary.keys).sum())
    write_seen_keys(folder, dataset.summary.keys)
    for earlier in folder.glob(f"*/{SEEN_FILE}"):  # `calibrate` keeps a second list, of training tiles alone.
        write_seen_keys(earlier.parent, dataset.summary.keys)

    unchanged = replace(scores, members=before[::views])
    old, new = (each.fused(parent.fusion).logits.argmax(1) for each in (unchanged, scores))
    notes = [
        f"Adapted from {origin['from']} with {len(data):,} tiles." + (f" New: {', '.join(added)}." if added else ""),
        f"It classifies {np.mean(new == labels):.1%} of them correctly when they are held back, and {origin['from']} "
        f"{np.mean(old == labels):.1%}.",
        *([f"{origin['from']} had already learnt from {seen:,} of them, so these figures are high."] if seen else []),
        *notes,
        *shortfalls(trust, card, labels),
    ]
    predictions = None
    if folds.count > 1:
        predictions = out_of_fold_predictions(card, dataset, np.arange(len(data)), scores, folds, groups is not None)
        notes += fold_notes(folds, classes)
    trained = publish(request, Assembled(folder, card, predictions, notes), data.notes)
    assert trained.version
    return Adapted(trained.version, trained, classes, labels, old, new)


def _run(
    model: Model, tiles: DiskArray, views: int, work: Path, advance: Advance
) -> tuple[Floats, list[DiskArray], list[int]]:
    """Every view's `[M,C]` probabilities, and each member's features, and the members that have their own.

    The others' features are their log probabilities.
    """
    probabilities = []
    widths: list[int] = []
    with_features: list[int] = []

    def features_of(batch: Pixels) -> Floats:
        outputs = model.engine.run(normalise(batch, model.card.stain))
        probabilities.append(np.stack([output["probabilities"] for output in outputs], axis=1))
        features = [output.get("features", floored_log(output["probabilities"])) for output in outputs]
        widths[:] = [each.shape[1] for each in features]
        with_features[:] = [member for member, output in enumerate(outputs) if "features" in output]
        advance(len(batch))
        return np.hstack(features)

    joined = DiskArray.write(work / "features.npy", map(features_of, in_views(tiles, views, recolour=False)))
    apart = [
        DiskArray.write(work / f"features-{member}.npy", (batch[:, end - width : end] for batch in in_batches(joined)))
        for member, (width, end) in enumerate(zip(widths, np.cumsum(widths), strict=True))
    ]
    return np.concatenate(probabilities), apart, with_features


def _write_members(model: Model, heads: list[KernelHead], step: int, folder: Path) -> Path:
    """The model's files, with each member's kernel head added to its graphs."""
    shutil.rmtree(folder, ignore_errors=True)
    copy_files(model.folder, folder)
    (folder / CARD_FILE).unlink()
    shutil.rmtree(folder / REPORT_FOLDER, ignore_errors=True)
    for member, head in zip(model.card.members, heads, strict=True):
        for file in {graph.file for graph in member.graphs.values()}:
            graph = read_graph(model.folder / file)
            head.append_to(graph, step)
            (folder / file).unlink()  # It may be a hard link to the earlier version's.
            (folder / file).write_bytes(graph.SerializeToString())
    return folder
