"""Fitting a model's trust on labelled tiles that no member trained on."""

import math
from pathlib import Path
from typing import Protocol

import numpy as np

from histovote.arrays import Floats, Indices, Pixels
from histovote.model.fusion import evidence, softmax
from histovote.model.model import Model
from histovote.model.trust import Calibration, Trust
from histovote.names import FUSION_RULES


class Tiles(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, rows: slice | Indices, /) -> Pixels: ...


def _temperature(logits: Floats, labels: Indices) -> float:
    grid = np.geomspace(0.1, 20, 100, dtype=np.float32)
    losses = [-np.log(softmax(logits / t)[np.arange(len(labels)), labels] + 1e-12).mean() for t in grid]
    return float(grid[np.argmin(losses)])


def fit_trust(
    model: Model, tiles: Tiles, labels: Indices, folder: Path, coverage: float = 0.99, seed: int = 0
) -> Trust:
    """Fit each rule's temperature and conformal threshold."""
    members = np.concatenate([model.score(tiles[start : start + 64]).members for start in range(0, len(tiles), 64)])
    rules = {}
    for rule in FUSION_RULES:
        logits = evidence(members, rule)
        temperature = _temperature(logits, labels)
        truth = np.sort(softmax(logits / np.float32(temperature))[np.arange(len(labels)), labels])
        rank = math.floor((len(labels) + 1) * (1 - coverage) + 1e-9)
        rules[rule] = Calibration(temperature=temperature, threshold=float(truth[rank - 1]) if rank else None)
    return Trust(tiles=len(labels), coverage=coverage, rules=rules)
