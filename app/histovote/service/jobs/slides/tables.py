"""The rows that are stored for each tile: its answer, and the embeddings from which any corrected answer follows."""

from collections.abc import Sequence
from dataclasses import fields

import numpy as np

from histovote.model.card import Card
from histovote.model.ood.image_stats import ImageStats
from histovote.model.scores import Scores
from histovote.model.verdicts import judge
from histovote.names import FusionRule
from histovote.runtime.cpu import Outputs
from histovote.service.jobs.slides.row_file import RowFile, Rows, as_rows
from histovote.slides.outputs.areas import TileAnswers

_HALF = float(np.finfo(np.float16).max)


def answer_rows(scores: Scores, card: Card, fusion: FusionRule) -> Rows:
    """The columns of `TileAnswers`, and `rejections`."""
    return as_rows(vars(TileAnswers.of(scores, judge(scores, fusion, card.trust))) | {"rejections": scores.rejections})


def read_answers(file: RowFile, classes: int) -> TileAnswers:
    if not len(file):
        return TileAnswers.empty(0, classes)
    rows = file.read()
    return TileAnswers(**{field.name: rows[field.name] for field in fields(TileAnswers)})


def embedding_rows(outputs: Sequence[Outputs], stats: ImageStats) -> Rows:
    """Features are most of a row, and half precision changes them by less than a JPEG does."""
    columns = dict(vars(stats))
    for member, output in enumerate(outputs):
        columns[f"probabilities/{member}"] = output["probabilities"]
        if "features" in output:
            columns[f"features/{member}"] = output["features"].clip(-_HALF, _HALF).astype(np.float16)
    return as_rows(columns)


def from_embedding_rows(rows: Rows) -> tuple[list[Outputs], ImageStats]:
    outputs: dict[str, Outputs] = {}
    for column in rows.dtype.names or ():
        name, _, member = column.partition("/")
        if member:
            outputs.setdefault(member, {})[name] = rows[column].astype(np.float32, order="C")
    return list(outputs.values()), ImageStats(**{field.name: rows[field.name] for field in fields(ImageStats)})
