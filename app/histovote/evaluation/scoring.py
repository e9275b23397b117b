"""Runs labelled tiles through the stages that serve them, and keeps every answer."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from histovote.arrays import Indices, Pixels
from histovote.data.duplicates.hashes import were_seen
from histovote.data.duplicates.search import link_copies
from histovote.data.groups import join, numbered
from histovote.data.labelled import LabelledTiles
from histovote.data.tile_store import Rows, unusable
from histovote.evaluation.colour_baseline import colour_features, crossed_baseline, trained_baseline
from histovote.evaluation.predictions import COLOUR, MODEL, Predictions
from histovote.imaging.picture import Picture
from histovote.imaging.windows import Windows, to_tile
from histovote.model.describe import Prepared
from histovote.model.model import Model
from histovote.model.results import Result
from histovote.model.scores import Scores
from histovote.model.streaming import prepare_ahead, tile_batches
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
    problems: list[str] = []

    def middles() -> Iterator[Pixels]:
        for images in _prepare(model, data, problems, progress):
            tiles = np.stack([_middle(model, image.windows) for image in images])
            for name, values in (_answer(model, images, rule) | {"colours": colour_features(tiles)}).items():
                batches[name].append(values)
            yield tiles
        if problems and not (skip_unreadable and batches):
            raise unusable(problems, len(data))

    keys, sets = link_copies(middles())
    found: dict[str, Any] = {name: np.concatenate(values) for name, values in batches.items()}
    data, colours = data.subset(found.pop("numbers")), found.pop("colours")

    predictors = [MODEL, *(f"rule:{name}" for name in FUSION_RULES)]
    predictors += [f"member:{member.name}" for member in model.card.members]
    owners = join(sets, numbered(data.groups)) if data.groups else sets
    baseline = (
        trained_baseline(*training, colours, len(data.classes))
        if training
        else crossed_baseline(colours, data.labels, owners, len(data.classes))
    )
    if baseline is not None:
        predictors.append(COLOUR)
        found["probabilities"] = np.concatenate([found["probabilities"], baseline[:, None]], axis=1)
        found["labels"] = np.column_stack([found["labels"], baseline.argmax(axis=1)])
    return Predictions(
        classes=data.classes,
        predictors=tuple(predictors),
        fusion=rule,
        truth=data.labels,
        copies=found["ids"][np.unique(sets, return_index=True)[1]][sets],
        seen=were_seen(model.folder, keys),
        folds=np.full(len(data), fold),
        repeats=np.full(len(data), repeat),
        trained=np.full(len(data), len(training[1]) if training else 0),
        paths=tuple(map(str, data.paths)),
        groups=data.groups,
        grouped=bool(grouped and training and data.groups),
        unreadable=tuple(problems),
        coverage=model.card.trust.coverage if model.card.trust else None,
        **found,
    )


def _prepare(
    model: Model, data: LabelledTiles, problems: list[str], progress: Callable[[int], object] | None
) -> Iterator[list[Prepared]]:
    scales: dict[Any, float | None] = dict(zip(data.paths, data.mpp, strict=True)) if data.mpp else {}
    for batch in prepare_ahead(data.paths, lambda path: model.prepare(path, scales.get(path))):
        failures = [item for item in batch if isinstance(item, Result)]
        problems += [f"{data.paths[item.index]}: {item.error.message}" for item in failures if item.error]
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
        "ids": np.array([_image_id(image.windows.pixels) for image in images], np.uint64),
        "probabilities": np.array(
            [[[answer.probabilities[name] for name in classes] for answer in row] for row in answers], np.float32
        ),
        "labels": np.array([[classes.index(_likeliest(answer)) for answer in row] for row in answers]),
        "verdicts": np.array([result.verdict for result in results[served]]),
        "plausible": np.array([[name in (result.plausible or ()) for name in classes] for result in results[served]]),
    }


def _likeliest(answer: Any) -> str:
    return str(answer.label or max(answer.probabilities, key=answer.probabilities.get))


def _image_id(pixels: Pixels) -> int:
    return int.from_bytes(hashlib.sha256(np.ascontiguousarray(pixels).data).digest()[:8])
