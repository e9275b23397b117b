"""The comparison of slide models that were tested on the same patients, and the scores that it needs."""

import hashlib
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from histovote.errors import InputError, UsageError
from histovote.evaluation.comparison import holm
from histovote.evaluation.metrics import Bootstrap
from histovote.records import Record
from histovote.slide_models.cases import outcome_of
from histovote.slide_models.members import Classes, Outcome, Survival
from histovote.slide_models.metrics import TITLES, Tests, ranking, scores_of


class SlideComparison(Record):
    """`second` against `first`, on the same patients. A positive difference favours `second`."""

    first: str
    second: str
    figure: str
    first_value: float
    second_value: float
    patients: int
    difference: float
    interval: tuple[float, float] | None
    p: float
    """From the spread of the difference over resamples of patients. With several comparisons, adjusted by Holm."""

    def __str__(self) -> str:
        ends = " (95% interval {:+.3f} to {:+.3f})".format(*self.interval) if self.interval else ""
        return (
            f"{self.second} against {self.first}, on {self.patients:,} patients\n"
            f"  {TITLES[self.figure]:<12}{self.second_value:.3f} against {self.first_value:.3f}\n"
            f"  Difference  {self.difference:+.3f}{ends}, p = {self.p:.3g}"
        )


def stored_scores(tests: Tests) -> dict[str, Any]:
    """What a comparison needs of the last test. Patients are only in one hash, and times only as their order."""
    *_, tested = tests.values()
    cases, classes = [each.case for each in tested], list(tested[0].answer.probabilities)
    outcome, rows = outcome_of(cases, classes), repr([(case.row.patient, case.row.label) for case in cases])
    truth = [outcome.labels] if isinstance(outcome, Classes) else [stats.rankdata(outcome.times), outcome.events]
    scores = {f"scores:{name}": own for name, own in scores_of(tested).items()}
    return {"tested": hashlib.sha256(rows.encode()).hexdigest(), "truth": np.array(truth)} | scores


def read_scores(path: Path) -> dict[str, Any]:
    try:
        with np.load(path) as file:
            return dict(file)
    except (OSError, EOFError, ValueError, zipfile.BadZipFile) as error:
        raise InputError("bad_report", f"Can't read {path}: {error}. Evaluate again.") from error


def compare_scores(candidates: Sequence[tuple[str, dict[str, Any], str]]) -> list[SlideComparison]:
    """Each is a name, its `stored_scores`, and `model` or a member. The later ones are set against the first."""
    first, truth, draws = candidates[0][0], candidates[0][1]["truth"], []
    outcome: Outcome = Classes((), truth[0]) if len(truth) == 1 else Survival(truth[0], truth[1] > 0)
    bootstrap, found = Bootstrap(np.arange(truth.shape[1])), []
    for name, stored, predictor in candidates:
        if stored["tested"] != candidates[0][1]["tested"]:
            cause = f"{first} and {name} were not tested on the same patients with the same labels."
            raise InputError("not_paired", cause, "data", "Test both on one table, with {}.")
        if (key := f"scores:{predictor}") not in stored:
            names = ", ".join(each.removeprefix("scores:") for each in stored if ":" in each)
            raise UsageError("unknown_member", f"{name}: there is no {predictor!r}. Choose from {names}.")
        draws.append(ranking(outcome, stored[key], bootstrap))
    if np.isnan(draws[0][0]):
        raise InputError("too_few", "A comparison needs patients of two classes, or with an event.")
    gains = [each - draws[0] for each in draws[1:]]
    chances = holm([2 * stats.norm.sf(abs(gain[0]) / (np.nanstd(gain[1:]) + 1e-12)) for gain in gains])
    for (name, _, _), own, gain, p in zip(candidates[1:], draws[1:], gains, chances, strict=True):
        ends = bootstrap.estimate(gain, least=-1)
        fields = {"first": first, "second": name, "first_value": draws[0][0], "second_value": own[0], "p": p}
        fields |= {"figure": "auc" if len(truth) == 1 else "c_index", "patients": truth.shape[1], "difference": gain[0]}
        interval = None if ends.low is None else (ends.low, ends.high)
        found.append(SlideComparison.model_validate(fields | {"interval": interval}))
    return found
