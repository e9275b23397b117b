"""Runs labelled tiles through the stages that serve them, and keeps every prediction, with a baseline's.

Staining and scanning differ from slide to slide, and that alone can tell classes apart. A model that does no better
may not be reading morphology.
"""

import hashlib
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from histovote.arrays import Floats, Indices, Pixels, evenly
from histovote.data.duplicates import Keys, link_copies
from histovote.data.grouping import group_numbers, merge_groups
from histovote.data.labelled import LabelledTiles
from histovote.data.seen import were_seen
from histovote.data.splits import fold_numbers
from histovote.data.tile_store import AnyArray, Unreadable, unusable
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
from histovote.runtime.threads import parallel_map
from histovote.runtime.work import PreparedImage

_STEP = 16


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


def image_id(pixels: Pixels) -> int:
    """A hash of an image as it was decoded. By it, `compare` pairs the reports of models of any tile size."""
    return int.from_bytes(hashlib.sha256(np.ascontiguousarray(pixels).data).digest()[:8])


def score_labelled(
    model: Model,
    data: LabelledTiles,
    *,
    fusion: FusionRule | None = None,
    training: tuple[AnyArray, Indices] | None = None,
    grouped: bool = True,
    fold: int = 0,
    skip_unreadable: bool = False,
    progress: Advance = ignore,
) -> Predictions:
    """Classify every tile as the service would. Classes are matched to the model's by name.

    `training` gives the tiles and labels that the model learnt from: the colour baseline learns from them too, and
    is otherwise cross-validated on `data`. `grouped` says whether they were split from `data` by group.
    """
    data, rule = data.match(model.classes), model.rule(fusion)
    batches: dict[str, list[NDArray[Any]]] = defaultdict(list)
    problems: list[Unreadable] = []

    def prepare(number: int, image: Header) -> Windows:
        return model.prepare(image, data.mpp[number] if data.mpp else None)

    def middles() -> Iterator[Pixels]:
        for outcome in stream_images(model.stage(), data.paths, prepare, partial(_image_columns, model, rule)):
            for number, (_, error) in sorted(outcome.errors.items()):
                problems.append(Unreadable(str(data.paths[number]), error.code, error.message))
            progress(len(outcome.numbers) + len(outcome.errors))
            if outcome.numbers:
                yield outcome.rows.pop("tiles")
                for name, values in outcome.rows.items():
                    batches[name].append(values)
        if problems and not (skip_unreadable and batches):
            raise unusable(problems, len(data))

    properties = tile_properties(middles())
    found: dict[str, Any] = {name: np.concatenate(values) for name, values in batches.items()}
    data, properties = data.subset(found.pop("numbers")), replace(properties, ids=found.pop("ids"))
    colours, known = found.pop("colours"), None
    if not training:
        # With no training tiles to match, the baseline sees whole images, and so is the same beside every model.
        properties = replace(properties, colours=colours)
    else:
        chosen = evenly(len(training[1]), MOST_TILES)
        known = colour_features(training[0][place] for place in chosen), training[1][chosen]
    predictions = _collect(model.card, rule, data, properties, np.arange(len(data)), found, known)
    seen = were_seen(model.folder, properties.keys)
    return replace(
        predictions,
        # Tiles of one flat colour, such as pure white, are alike in every data set.
        seen=seen & colours[seen, DEVIATIONS].any(),
        folds=np.full(len(data), fold),
        trained=np.full(len(data), len(training[1]) if training else 0),
        grouped=bool(grouped and training and data.groups),
        unreadable=tuple(problems),
    )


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
    return replace(
        _collect(card, card.fusion, data, properties, test, columns, (properties.colours[train], data.labels[train])),
        folds=np.full(len(test), fold),
        trained=np.full(len(test), len(train)),
        grouped=bool(grouped and data.groups),
    )


def _collect(
    card: Card,
    rule: FusionRule,
    data: LabelledTiles,
    properties: TileProperties,
    rows: Indices,
    columns: dict[str, Any],
    training: tuple[Floats, Indices] | None,
) -> Predictions:
    """The predictions for these `rows` of the data, with the colour baseline's."""
    data, colours, copies = data.subset(rows), properties.colours[rows], properties.copies[rows]
    zeros = np.zeros(len(rows), np.intp)
    predictions = Predictions(
        classes=data.classes,
        predictors=(MODEL, *(f"rule:{name}" for name in FUSION_RULES), *(f"member:{m.name}" for m in card.members)),
        fusion=rule,
        truth=data.labels,
        ids=properties.ids[rows],
        copies=properties.ids[np.unique(properties.copies, return_index=True)[1]][copies],
        seen=zeros > 0,
        folds=zeros,
        repeats=zeros,
        trained=zeros,
        paths=tuple(map(str, data.paths)),
        groups=data.groups,
        grades=data.grades or (data.classes if card.ordinal else ()),
        card=card,
        coverage=card.trust.coverage if card.trust else None,
        **columns,
    )
    baseline: Floats | None
    if training:
        baseline = trained_baseline(*training, colours, len(data.classes))
    else:
        group_of = merge_groups(copies, group_numbers(data.groups)) if data.groups else copies
        baseline = cross_validated_baseline(colours, data.labels, group_of, len(data.classes))
    return predictions if baseline is None else predictions.with_predictor(COLOUR, baseline)


def _middle(model: Model, windows: Windows) -> Pixels:
    """The tile that training would have taken from this image."""
    return to_tile(Picture(windows.pixels, windows.mpp), model.card.tile_size, model.card.mpp)


def _image_columns(model: Model, served: FusionRule, images: Sequence[PreparedImage], scores: Scores) -> dict[str, Any]:
    """These images' columns of `Predictions`, and their middle tiles."""
    layouts = [image.windows for image in images]
    by_rule = {rule: answer_images(model.card, layouts, scores, rule) for rule in FUSION_RULES}
    answers, members = by_rule[served], slice(len(model.card.members))
    return {
        "tiles": np.stack([_middle(model, windows) for windows in layouts]),
        "numbers": np.array([image.number for image in images]),
        "ids": np.array([image_id(windows.pixels) for windows in layouts], np.uint64),
        "colours": colour_features(windows.pixels for windows in layouts),
        **_columns([answers, *by_rule.values()], answers.raw[:, members], answers.raw_labels[:, members]),
    }


def _columns(fused: Sequence[Judgement | ImageAnswers], members: Floats, member_labels: Indices) -> dict[str, Any]:
    """Fields of `Predictions`. `fused` has the served rule's answers, and then each rule's."""
    served = fused[0]
    return {
        "probabilities": np.hstack([*(each.probabilities[:, None] for each in fused), members]),
        "labels": np.column_stack([*(each.labels for each in fused), member_labels]),
        "verdicts": served.verdicts,
        "plausible": np.zeros_like(served.probabilities, np.bool_) if served.plausible is None else served.plausible,
    }


MOST_TILES = 5000
"""That the baseline learns from."""
DEVIATIONS = slice(3, 6)
"""Among the features."""
_FOLDS = 5
_SIDE = 32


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

    chosen = evenly(len(labels), MOST_TILES)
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
