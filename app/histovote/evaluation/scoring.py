"""Runs labelled tiles through the stages that serve them, and keeps every prediction, with a baseline's.

Staining and scanning differ from slide to slide, and that alone can tell classes apart. A model that does no better
may not be reading morphology.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from histovote.arrays import Floats, Indices, Pixels, evenly
from histovote.data.duplicates import link_copies
from histovote.data.grouping import group_numbers, merge_groups
from histovote.data.labelled import LabelledTiles
from histovote.data.seen import were_seen
from histovote.data.splits import fold_numbers
from histovote.data.tile_store import Keys, image_id, unusable
from histovote.errors import InputError
from histovote.evaluation.predictions import COLOUR, MODEL, Predictions
from histovote.imaging.picture import Header, Picture
from histovote.imaging.windows import Windows, to_tile
from histovote.model.answers import ImageAnswers, answer_images
from histovote.model.card import Card
from histovote.model.model import Model
from histovote.model.scores import Scores
from histovote.model.verdicts import Judgement, judge
from histovote.names import FUSION_RULES, FusionRule
from histovote.progress import Advance, ignore
from histovote.runtime.streams import stream_images
from histovote.runtime.tables import join
from histovote.runtime.threads import parallel_map
from histovote.runtime.work import PreparedImage

Training = tuple[Floats, Indices]
"""The `colour_features` and the labels of the tiles that a model learnt from."""

_STEP = 16
_MOST_TILES = 5000
"""That the baseline learns from."""
_DEVIATIONS = slice(3, 6)
"""Among its features."""
_FOLDS = 5
_SIDE = 32


@dataclass(frozen=True, eq=False)
class TileProperties:
    ids: Keys
    """Each image's `image_id`."""
    keys: Keys
    """Each tile's hash, whichever way it is turned or flipped."""
    copies: Indices
    """A number that a tile shares with its copies."""
    colours: Floats
    """The colour baseline's features."""


def tile_properties(batches: Iterable[Pixels], ids: Keys | None = None, progress: Advance = ignore) -> TileProperties:
    """`ids` are those of the images that the tiles were made from. By default each tile is its own image."""
    own_ids: list[int] = []
    colours: list[Floats] = []

    def each() -> Iterator[Pixels]:
        for batch in batches:
            colours.extend(parallel_map(colour_features, np.split(batch, range(_STEP, len(batch), _STEP))))
            own_ids.extend(parallel_map(image_id, batch) if ids is None else ())
            yield batch
            progress(len(batch))

    keys, copies = link_copies(each())
    return TileProperties(np.array(own_ids, np.uint64) if ids is None else ids, keys, copies, np.concatenate(colours))


def score_labelled(
    model: Model,
    data: LabelledTiles,
    *,
    fusion: FusionRule | None = None,
    training: Training | None = None,
    grouped: bool = True,
    skip_unreadable: bool = False,
    progress: Advance = ignore,
) -> Predictions:
    """Classify every tile as the service would. Classes are matched to the model's by name.

    The colour baseline learns from `training`, or else is cross-validated on `data`. `grouped` says whether the two
    were split by group.
    """
    data, card, served = data.match(model.classes), model.card, model.rule(fusion)
    batches: list[dict[str, Any]] = []
    problems: dict[Path, InputError] = {}

    def prepare(number: int, image: Header) -> Windows:
        return model.prepare(image, data.mpp[number] if data.mpp else None)

    def finish(images: Sequence[PreparedImage], scores: Scores) -> dict[str, Any]:
        layouts, members = [image.windows for image in images], slice(len(card.members))
        by_rule = {rule: answer_images(card, layouts, scores, rule) for rule in FUSION_RULES}
        answers = by_rule[served]
        # The tile that training would have taken from each image.
        tiles = np.stack([to_tile(Picture(each.pixels, each.mpp), card.tile_size, card.mpp) for each in layouts])
        return {
            "tiles": tiles,
            "numbers": np.array([image.number for image in images]),
            "ids": np.array([image_id(each.pixels) for each in layouts], np.uint64),
            # With no training tiles to match, the baseline sees whole images, and so is the same beside every model.
            "colours": colour_features(tiles if training else [each.pixels for each in layouts]),
            **_columns([answers, *by_rule.values()], answers.raw[:, members], answers.raw_labels[:, members]),
        }

    def tiles() -> Iterator[Pixels]:
        for outcome in stream_images(model.stage(), data.paths, prepare, finish):
            problems.update({data.paths[number]: copy(error) for number, (_, error) in sorted(outcome.errors.items())})
            progress(len(outcome.numbers) + len(outcome.errors))
            if outcome.numbers:
                yield outcome.rows.pop("tiles")
                batches.append(outcome.rows)
        if problems and not (skip_unreadable and batches):
            raise unusable(problems, len(data))

    keys, copies = link_copies(tiles())
    found, seen = join(batches), were_seen(model.folder, keys)
    data = data.subset(found.pop("numbers"))
    properties = TileProperties(found.pop("ids"), keys, copies, found.pop("colours"))
    predictions = _collect(card, data, properties, np.arange(len(data)), found, training, grouped)
    # Tiles of one flat colour, such as pure white, are alike in every data set.
    seen &= properties.colours[seen, _DEVIATIONS].any()
    return replace(predictions, fusion=served, seen=seen, unreadable=problems)


def predictions_from_scores(
    card: Card,
    data: LabelledTiles,
    properties: TileProperties,
    scores: Scores,
    *,
    test: Indices,
    train: Indices,
    grouped: bool = True,
    fold: int = 0,
) -> Predictions:
    """One fold's predictions, without running a model or reading a tile.

    `data` and `properties` are of all tiles. `scores` are of those at `test`, from members that learnt from `train`.
    """
    judged = [judge(scores, rule, card.trust) for rule in (card.fusion, *FUSION_RULES)]
    columns = _columns(judged, scores.members, scores.members.argmax(axis=2))
    training = properties.colours[train], data.labels[train]
    return replace(_collect(card, data, properties, test, columns, training, grouped), folds=np.full(len(test), fold))


def _collect(
    card: Card,
    data: LabelledTiles,
    properties: TileProperties,
    rows: Indices,
    columns: dict[str, Any],
    training: Training | None,
    grouped: bool,
) -> Predictions:
    """The predictions for these `rows` of the data, with the colour baseline's."""
    data, colours, copies = data.subset(rows), properties.colours[rows], properties.copies[rows]
    zeros = np.zeros(len(rows), np.intp)
    predictions = Predictions(
        classes=data.classes,
        predictors=(MODEL, *(f"rule:{name}" for name in FUSION_RULES), *(f"member:{m.name}" for m in card.members)),
        fusion=card.fusion,
        truth=data.labels,
        ids=properties.ids[rows],
        copies=properties.ids[np.unique(properties.copies, return_index=True)[1]][copies],
        seen=zeros > 0,
        folds=zeros,
        repeats=zeros,
        trained=np.full(len(rows), len(training[1]) if training else 0),
        paths=tuple(map(str, data.paths)),
        groups=data.groups,
        index=data.index,
        grouped=bool(grouped and training and data.groups),
        grades=data.grades or (data.classes if card.ordinal else ()),
        card=card,
        coverage=card.trust.coverage if card.trust else None,
        **columns,
    )
    if training:
        return predictions.with_predictor(COLOUR, trained_baseline(*training, colours, len(data.classes)))
    group_of = merge_groups(copies, group_numbers(data.groups)) if data.groups else copies
    baseline = cross_validated_baseline(colours, data.labels, group_of, len(data.classes))
    return predictions if baseline is None else predictions.with_predictor(COLOUR, baseline)


def _columns(fused: Sequence[Judgement | ImageAnswers], members: Floats, member_labels: Indices) -> dict[str, Any]:
    """Fields of `Predictions`. `fused` has the served rule's answers, and then each rule's."""
    served = fused[0]
    return {
        "probabilities": np.hstack([*(each.probabilities[:, None] for each in fused), members]),
        "labels": np.column_stack([*(each.labels for each in fused), member_labels]),
        "verdicts": served.verdicts,
        "plausible": np.zeros_like(served.probabilities, np.bool_) if served.plausible is None else served.plausible,
    }


def colour_features(images: Iterable[Pixels]) -> Floats:
    """`[N,15]`: the mean, the deviation and the 10th, 50th and 90th percentiles of red, green and blue.

    They are taken at one small size, since the spread of an image's own pixels grows with its resolution.
    """
    resized = (
        Image.fromarray(image).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, reducing_gap=2) for image in images
    )
    small = np.stack([np.asarray(image) for image in resized])
    values = np.sort(np.moveaxis(small, 3, 1).reshape(len(small), 3, -1), kind="stable")
    percentiles = values[..., [values.shape[2] * tenth // 10 for tenth in (1, 5, 9)]].reshape(len(small), -1)
    return np.hstack([values.mean(axis=2), values.std(axis=2), percentiles], dtype=np.float32)


def trained_baseline(known: Floats, labels: Indices, features: Floats, classes: int) -> Floats:
    """Probabilities for `features`, learnt from the `known` features of the tiles that trained the model."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    chosen = evenly(len(labels), _MOST_TILES)
    probabilities, present = np.zeros((len(features), classes), np.float32), np.unique(labels[chosen])
    if len(present) == 1:
        probabilities[:, present] = 1
        return probabilities
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=500))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(known[chosen].astype(np.float64), labels[chosen])
    probabilities[:, present] = model.predict_proba(features.astype(np.float64))
    return probabilities


def cross_validated_baseline(features: Floats, labels: Indices, group_of: Indices, classes: int) -> Floats | None:
    """Out-of-fold probabilities, keeping each group's tiles together. None if there is too little to learn from."""
    folds = fold_numbers(labels, group_of, _FOLDS, "colour")
    if not folds.any() or len(set(labels.tolist())) < 2:
        return None
    probabilities = np.empty((len(labels), classes), np.float32)
    for tested in (folds == fold for fold in range(folds.max() + 1)):
        probabilities[tested] = trained_baseline(features[~tested], labels[~tested], features[tested], classes)
    return probabilities
