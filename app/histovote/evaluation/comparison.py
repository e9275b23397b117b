"""Paired tests of whether one predictor is more accurate than another on the same tiles."""

import hashlib
import io
import math
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import stats

from histovote.arrays import Flags, Indices
from histovote.data.grouping import group_numbers, merge_groups
from histovote.errors import InputError, UsageError, spelled
from histovote.evaluation.metrics import Numbers
from histovote.evaluation.predictions import MODEL, Predictions
from histovote.records import Record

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
        np.savez_compressed(buffer := io.BytesIO(), **(vars(self) | small))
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


Pairing = Literal["runs", "groups", "tiles"]

_WILCOXON_NEEDS = 6
"""With fewer differences, no two-sided p can be under 0.05."""


class Candidate(NamedTuple):
    name: str
    correctness: Correctness
    predictor: str = MODEL
    """`model`, `colour`, or the name of a rule, a member or a baseline."""

    def right(self) -> Flags:
        known = self.correctness.predictors
        for key in (self.predictor, f"member:{self.predictor}", f"rule:{self.predictor}", f"baseline:{self.predictor}"):
            if key in known:
                return np.asarray(self.correctness.right[known.index(key)])
        names = ", ".join(key.split(":", 1)[-1] for key in known)
        raise UsageError("unknown_member", f"{self.name}: there is no {self.predictor!r}. Choose from {names}.")


class Comparison(Record):
    """`second` against `first`. A positive difference favours `second`."""

    first: str
    second: str
    first_accuracy: float
    second_accuracy: float
    pairing: Pairing
    pairs: int
    wins: int
    losses: int
    difference: float
    """The mean over pairs, each weighing the same."""
    interval: tuple[float, float] | None
    t: float | None
    t_p: float | None
    uncorrected_t_p: float | None
    """For runs: the textbook test, which takes them to be independent."""
    wilcoxon_p: float
    notes: list[str]

    def __str__(self) -> str:
        interval = ""
        if self.interval:
            interval = f" (95% interval {100 * self.interval[0]:+.2f} to {100 * self.interval[1]:+.2f})"
        t_test = "n/a: every pair differs by the same" if self.t is None else f"t = {self.t:.2f}, p = {self.t_p:.3g}"
        if self.uncorrected_t_p is not None:
            t_test += f" (uncorrected p = {self.uncorrected_t_p:.3g})"
        tally = f"{self.wins:,} better, {self.losses:,} worse, {self.pairs - self.wins - self.losses:,} tied"
        return "\n".join(
            [
                f"{self.second} against {self.first}",
                f"  Accuracy    {self.second_accuracy:.2%} against {self.first_accuracy:.2%}",
                f"  Pairs       {self.pairs:,} {self.pairing}: {tally}",
                f"  Difference  {100 * self.difference:+.2f} points, the mean over {self.pairing}{interval}",
                f"  Paired t    {t_test}",
                f"  Wilcoxon    p = {self.wilcoxon_p:.3g}",
                *(f"  Note: {note}" for note in self.notes),
            ]
        )


def compare_all(candidates: Sequence[Candidate], pairing: Pairing | None = None) -> list[Comparison]:
    """Each later candidate against the first. With several, the p-values are adjusted by Holm's method."""
    found = [_compare(candidates[0], other, pairing) for other in candidates[1:]]
    if len(found) == 1:
        return found
    note = f"The p-values are adjusted for {len(found)} comparisons (Holm). The intervals are not."
    adjusted = {key: holm([getattr(each, key) for each in found]) for key in ("t_p", "uncorrected_t_p", "wilcoxon_p")}
    return [
        each.model_copy(update={key: values[n] for key, values in adjusted.items()} | {"notes": [*each.notes, note]})
        for n, each in enumerate(found)
    ]


def _compare(first: Candidate, second: Candidate, pairing: Pairing | None) -> Comparison:
    if first.correctness.tested != second.correctness.tested:
        raise InputError(
            "not_paired",
            f"{first.name} and {second.name} were not tested on the same tiles with the same labels.",
            "data",
            "Train both with the same data, seed and split, or test both on new tiles with {}.",
        )
    pairing, units = _pair(first.correctness, second.correctness, pairing)
    ours, theirs, sizes = first.right(), second.right(), np.bincount(units)
    if len(sizes) < 2:
        raise InputError("too_few", f"A paired test needs two {pairing}, and there is one.", "by", "Change {}.")
    gains = np.bincount(units, theirs.astype(np.float64) - ours) / sizes
    # Runs share training tiles, so their results vary less than new studies' would (Nadeau and Bengio, 2003).
    overlap = sizes.mean() / first.correctness.trained if pairing == "runs" and first.correctness.trained else 0.0
    t, p, interval = _t_test(gains, overlap)
    return Comparison(
        first=first.name,
        second=second.name,
        first_accuracy=ours.mean(),
        second_accuracy=theirs.mean(),
        pairing=pairing,
        pairs=len(gains),
        wins=int((gains > 0).sum()),
        losses=int((gains < 0).sum()),
        difference=gains.mean(),
        interval=interval,
        t=t,
        t_p=p,
        uncorrected_t_p=_t_test(gains, 0)[1] if overlap else None,
        wilcoxon_p=_wilcoxon(gains),
        notes=_notes(first, second, pairing, gains),
    )


def _pair(first: Correctness, second: Correctness, wanted: Pairing | None) -> tuple[Pairing, Indices]:
    """By default the coarsest unit that both share: a test on tiles of one slide counts that slide many times."""
    possible: dict[Pairing, Indices] = {}
    if first.runs.any() and np.array_equal(first.runs, second.runs):
        possible["runs"] = first.runs
    tiles = merge_groups(first.tiles, second.tiles)
    if groups := [each.groups for each in (first, second) if each.groups is not None]:
        possible["groups"] = reduce(merge_groups, groups, tiles)
    possible["tiles"] = tiles
    pairing = wanted or next(iter(possible))
    if pairing not in possible:
        raise UsageError("bad_pairing", f"These can't be paired by {pairing}, only by {' or '.join(possible)}.")
    return pairing, possible[pairing]


def _t_test(gains: Numbers, overlap: float) -> tuple[float | None, float | None, tuple[float, float] | None]:
    if np.ptp(gains) < 1e-12:
        return None, None, None
    error = math.sqrt(gains.var(ddof=1) * (1 / len(gains) + overlap))
    t, spread = gains.mean() / error, stats.t(len(gains) - 1)
    reach = spread.ppf(0.975) * error
    return t, 2 * spread.sf(abs(t)), (max(-1, gains.mean() - reach), min(1, gains.mean() + reach))


def _wilcoxon(gains: Numbers) -> float:
    moved = gains[gains != 0].round(12)
    if not len(moved):
        return 1.0
    # With all ranks tied it is the sign test (for tiles, McNemar's), which is exact at any size.
    if len(set(np.abs(moved))) == 1:
        return float(stats.binomtest(int((moved > 0).sum()), len(moved)).pvalue)
    return float(stats.wilcoxon(moved).pvalue)


def holm(values: Sequence[float | None]) -> list[float | None]:
    adjusted, floor = list(values), 0.0
    for rank, (value, place) in enumerate(sorted((p, place) for place, p in enumerate(values) if p is not None)):
        adjusted[place] = floor = min(1.0, max(floor, value * (len(values) - rank)))
    return adjusted


def _notes(first: Candidate, second: Candidate, pairing: Pairing, gains: Numbers) -> list[str]:
    notes = {
        "runs": [
            "Runs share training tiles. The t test allows for that (Nadeau and Bengio); Wilcoxon's can't, so its p is "
            "too small."
        ],
        "groups": [f"This compares these trained models, not their recipes: for that, train with {spelled('folds')}."],
        "tiles": ["Tiles of one slide or patient are not independent, so both p-values are likely too small."],
    }[pairing]
    if pairing == "runs" and first.correctness.groups is None and second.correctness.groups is None:
        notes.append("No slides or patients were given, so the runs were split by tile.")
    if 0 < (moved := np.count_nonzero(gains)) < _WILCOXON_NEEDS:
        notes.append(f"Wilcoxon's test can't reach 0.05 with under {_WILCOXON_NEEDS} pairs that differ: here, {moved}.")
    return notes + [
        f"{each.name} was trained or tuned on {each.correctness.seen:,} of these tiles, which favours it."
        for each in (first, second)
        if each.correctness.seen
    ]
