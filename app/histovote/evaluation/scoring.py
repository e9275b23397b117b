"""Runs labelled tiles through the stages that serve them, and keeps every prediction."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from histovote.arrays import Indices, Pixels, evenly
from histovote.data.duplicates.hashes import were_seen
from histovote.data.groups import join, numbered
from histovote.data.labelled import LabelledTiles
from histovote.data.tile_store import Rows, Unreadable, unusable
from histovote.evaluation.colour_baseline import MOST_TILES, colour_features, crossed_baseline, trained_baseline
from histovote.evaluation.predictions import COLOUR, MODEL, Predictions
from histovote.evaluation.tile_summary import TileSummary, image_id, summarise_tiles
from histovote.imaging.picture import Picture
from histovote.imaging.windows import Windows, to_tile
from histovote.model.card import Card
from histovote.model.describe import Prepared
from histovote.model.model import Model
from histovote.model.results import Result
from histovote.model.scores import Scores
from histovote.model.streaming import prepare_ahead, tile_batches
from histovote.model.verdicts import judge
from histovote.names import FUSION_RULES, FusionRule


def score_labelled(
    model: Model,
    data: LabelledTiles,
    *,
    fusion: FusionRule | None = None,
    training: tuple[Rows, Indices] | None = None,
    grouped: bool = True,
    fold: int = 0,
    repeat: int = 0,
    skip_unreadable: bool = False,
    progress: Callable[[int], object] | None = None,
) -> Predictions:
    """Classify every tile as the service would. Classes are matched to the model's by name.

    `training` gives the tiles and labels that the model learnt from: the colour baseline learns from them too, and
    is otherwise cross-validated on `data`. `grouped` says whether they were split from `data` by group.
    """
    data, rule = data.match(model.classes), model.rule(fusion)
    batches: dict[str, list[NDArray[Any]]] = defaultdict(list)
    problems: list[Unreadable] = []

    def middles() -> Iterator[Pixels]:
        for images in _prepare(model, data, problems, progress):
            for name, values in _answer(model, images, rule).items():
                batches[name].append(values)
            yield np.stack([_middle(model, image.windows) for image in images])
        if problems and not (skip_unreadable and batches):
            raise unusable(problems, len(data))

    summary = summarise_tiles(middles())
    found: dict[str, Any] = {name: np.concatenate(values) for name, values in batches.items()}
    data, summary = data.subset(found.pop("numbers")), replace(summary, ids=found.pop("ids"))
    known = None
    if training:
        chosen = evenly(len(training[1]), MOST_TILES)
        known = colour_features(training[0][place] for place in chosen), training[1][chosen]
    predictions = _collect(model.card, rule, data, summary, np.arange(len(data)), found, known)
    return replace(
        predictions,
        seen=were_seen(model.folder, summary.keys),
        folds=np.full(len(data), fold),
        repeats=np.full(len(data), repeat),
        trained=np.full(len(data), len(training[1]) if training else 0),
        grouped=bool(grouped and training and data.groups),
        unreadable=tuple(problems),
    )


def predictions_from_scores(
    card: Card,
    data: LabelledTiles,
    summary: TileSummary,
    scores: Scores,
    *,
    test: Indices,
    train: Indices,
    grouped: bool = True,
    fold: int = 0,
    repeat: int = 0,
) -> Predictions:
    """One fold's predictions, without running a model or reading a tile.

    `data` and `summary` are of all tiles. `scores` are of those at `test`, from members that learnt from `train`.
    """
    judged = [judge(scores, rule, card.trust) for rule in (card.fusion, *FUSION_RULES)]
    served = judged[0]
    columns = {
        "probabilities": np.hstack([*(each.probabilities[:, None] for each in judged), scores.members]),
        "labels": np.column_stack([*(each.labels for each in judged), scores.members.argmax(axis=2)]),
        "verdicts": served.verdicts,
        "plausible": np.zeros(served.probabilities.shape, np.bool_) if served.plausible is None else served.plausible,
    }
    return replace(
        _collect(card, card.fusion, data, summary, test, columns, (summary.colours[train], data.labels[train])),
        folds=np.full(len(test), fold),
        repeats=np.full(len(test), repeat),
        trained=np.full(len(test), len(train)),
        grouped=bool(grouped and data.groups),
    )


def _collect(
    card: Card,
    rule: FusionRule,
    data: LabelledTiles,
    summary: TileSummary,
    rows: Indices,
    columns: dict[str, Any],
    training: tuple[NDArray[Any], Indices] | None,
) -> Predictions:
    """The predictions for these `rows` of the data, with the colour baseline's."""
    data, colours, copies = data.subset(rows), summary.colours[rows], summary.copies[rows]
    zeros = np.zeros(len(rows), np.intp)
    predictions = Predictions(
        classes=data.classes,
        predictors=(MODEL, *(f"rule:{name}" for name in FUSION_RULES), *(f"member:{m.name}" for m in card.members)),
        fusion=rule,
        truth=data.labels,
        ids=summary.ids[rows],
        copies=summary.ids[np.unique(summary.copies, return_index=True)[1]][copies],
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
    if training:
        baseline = trained_baseline(*training, colours, len(data.classes))
    else:
        owners = join(copies, numbered(data.groups)) if data.groups else copies
        baseline = crossed_baseline(colours, data.labels, owners, len(data.classes))
    return predictions if baseline is None else predictions.with_predictor(COLOUR, baseline)


def _prepare(
    model: Model, data: LabelledTiles, problems: list[Unreadable], progress: Callable[[int], object] | None
) -> Iterator[list[Prepared]]:
    scales: dict[Any, float | None] = dict(zip(data.paths, data.mpp, strict=True)) if data.mpp else {}
    for batch in prepare_ahead(data.paths, lambda path: model.prepare(path, scales.get(path))):
        failures = [item for item in batch if isinstance(item, Result)]
        problems += [
            Unreadable(str(data.paths[item.index]), item.error.code, item.error.message)
            for item in failures
            if item.error
        ]
        if images := [item for item in batch if isinstance(item, Prepared)]:
            yield images
        if progress:
            progress(len(batch))


def _middle(model: Model, windows: Windows) -> Pixels:
    """The tile that training would have taken from this image."""
    return to_tile(Picture(windows.pixels, windows.mpp), model.card.tile_size, model.card.mpp)


def _answer(model: Model, images: Sequence[Prepared], served: FusionRule) -> dict[str, NDArray[Any]]:
    """These images' columns of `Predictions`."""
    scores = Scores.join([model.score(tiles) for tiles in tile_batches([image.windows for image in images])])
    results = {rule: model.describe(images, scores, fusion=rule) for rule in FUSION_RULES}
    answers: list[list[Any]] = [
        [result, *(results[rule][row] for rule in FUSION_RULES), *(result.members or {}).values()]
        for row, result in enumerate(results[served])
    ]
    classes = model.classes
    return {
        "numbers": np.array([image.number for image in images]),
        "ids": np.array([image_id(image.windows.pixels) for image in images], np.uint64),
        "probabilities": np.array(
            [[[answer.probabilities[name] for name in classes] for answer in row] for row in answers], np.float32
        ),
        "labels": np.array([[classes.index(_likeliest(answer)) for answer in row] for row in answers]),
        "verdicts": np.array([result.verdict for result in results[served]]),
        "plausible": np.array([[name in (result.plausible or ()) for name in classes] for result in results[served]]),
    }


def _likeliest(answer: Any) -> str:
    return str(answer.label or max(answer.probabilities, key=answer.probabilities.get))
