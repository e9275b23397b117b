"""Which tiles each predictor got right: the little that a comparison needs, with no name and no hash of any tile."""

import hashlib
import io
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from histovote.arrays import Flags, Indices
from histovote.data.grouping import group_numbers
from histovote.errors import InputError
from histovote.evaluation.predictions import Predictions

CORRECTNESS_FILE = "answers.npz"


@dataclass(frozen=True, eq=False)
class Correctness:
    """Rows are in an order that depends only on the tiles, so two evaluations of the same tiles line up."""

    tested: str
    """One hash of all the tiles, their classes and their repeats."""
    predictors: tuple[str, ...]
    right: Flags
    """`[P,N]`."""
    tiles: Indices
    """Shared by a tile's copies and its repeated tests."""
    groups: Indices | None
    runs: Indices
    """Which fold of which repeat tested each row."""
    trained: float
    """The mean number of training tiles in a run."""
    seen: int
    """How many of the tiles had trained the model."""

    @classmethod
    def of(cls, predictions: Predictions) -> "Correctness":
        names = np.array(predictions.classes)[predictions.truth]
        order = np.lexsort((names, predictions.ids, predictions.repeats))
        rows = zip(*(column[order].tolist() for column in (predictions.repeats, predictions.ids, names)), strict=True)
        return cls(
            tested=hashlib.sha256(repr(list(rows)).encode()).hexdigest(),
            predictors=predictions.predictors,
            right=(predictions.labels == predictions.truth[:, None])[order].T,
            tiles=predictions.originals()[order],
            groups=group_numbers(predictions.groups)[order] if predictions.groups else None,
            runs=group_numbers(predictions.repeats * (predictions.folds.max() + 1) + predictions.folds)[order],
            trained=float(predictions.trained.mean()),
            seen=int(predictions.seen.sum()),
        )

    def to_bytes(self) -> bytes:
        # A row stores how far back its tile's first row is. That is nearly always alike, and compresses to nothing.
        firsts = np.unique(self.tiles, return_index=True)[1][self.tiles]
        small: dict[str, Any] = {
            "right": np.packbits(self.right, axis=1),
            "tiles": _narrow(np.arange(len(firsts)) - firsts),
            "groups": np.empty(0) if self.groups is None else _narrow(self.groups),
            "runs": _narrow(self.runs),
        }
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **(vars(self) | small))
        return buffer.getvalue()

    @classmethod
    def read(cls, path: Path) -> "Correctness":
        try:
            with np.load(path) as file:
                back, groups = file["tiles"].astype(np.intp), file["groups"].astype(np.intp)
                return cls(
                    tested=str(file["tested"]),
                    predictors=tuple(file["predictors"].tolist()),
                    right=np.unpackbits(file["right"], axis=1, count=len(back)).astype(np.bool_),
                    tiles=group_numbers(np.arange(len(back)) - back),
                    groups=groups if len(groups) else None,
                    runs=file["runs"].astype(np.intp),
                    trained=float(file["trained"]),
                    seen=int(file["seen"]),
                )
        except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile) as error:
            raise InputError("bad_report", f"Can't read {path}: {error}. Evaluate again.") from error


def _narrow(numbers: Indices) -> Indices:
    return numbers.astype(np.min_scalar_type(numbers.max()))
