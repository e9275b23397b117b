"""Fitting a model's trust on labelled tiles that no member trained on.

Temperature scaling follows Guo et al. (ICML 2017), and the sets are split conformal prediction on the true class's
probability (Sadinle, Lei and Wasserman, JASA 2019).
"""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from histovote.arrays import Flags, Floats, Indices
from histovote.errors import InputError, UsageError
from histovote.evaluation.screening import MIN_TILES, fit_rejection
from histovote.evaluation.store import Rows, in_batches
from histovote.model.card import Card
from histovote.model.fusion import evidence, floored_log, fused_labels, softmax
from histovote.model.judgement import calibrated
from histovote.model.model import Model
from histovote.model.scores import Scores
from histovote.model.scoring import Scorer, sureness
from histovote.model.trust import Calibration, Cascade, Trust
from histovote.names import FUSION_RULES

EXPECTED_MISSES = 0.7
"""The part of the allowed misses that the sets may plan on. With all of it, `confident` would be wrong too often."""

MIN_SURE = 0.85
"""However well the first member agrees with the rest, it never answers alone with less."""

CASCADE_LOSS = 0.001
"""The accuracy that the cascade may lose on the calibration tiles."""

CASCADE_CHANGES = 0.005
"""The share of their labels that it may change."""

MIN_CASCADE_TILES = 50


def tiles_needed(coverage: float) -> int:
    """The fewest calibration tiles that can promise this coverage."""
    if not 0 < coverage < 1:
        raise UsageError("bad_coverage", f"Coverage is a share between 0 and 1, such as 0.99, not {coverage}.")
    return max(1, math.ceil(coverage / (1 - coverage) - 1e-9))


def fit_trust(model: Model, tiles: Rows, labels: Indices, folder: Path, coverage: float = 0.99, seed: int = 0) -> Trust:
    """Fit temperatures, conformal thresholds, rejection and the cascade. Arrays are written into `folder`.

    `tiles` are at the model's size, before any stain normalisation.
    """
    tiles_needed(coverage)
    if not len(labels):
        raise InputError("no_tiles", "There are no tiles to calibrate on.")
    rejection = fit_rejection(model, tiles, labels, folder, seed)
    trust = Trust(tiles=len(labels), coverage=coverage, rules=dict.fromkeys(FUSION_RULES, Calibration()))
    trust = trust.model_copy(update={"rejection": rejection})
    scorer = Scorer(model.engine, folder, model.card.model_copy(update={"trust": trust}))
    parts = [scorer.survey(batch) for batch in in_batches(tiles)]
    scores, familiar = Scores.join([part[0] for part in parts]), np.concatenate([part[1] for part in parts])

    rules = {
        rule: Calibration(temperature=fit_temperature(evidence(scores.members, rule), labels)) for rule in trust.rules
    }
    cascade, in_turn = None, None
    # The cascade would let strangers through, if only the members that it spares could tell them.
    guarded = not rejection.probes or rejection.probes.first_limit is not None
    if len(model.card.members) > 1 and len(labels) >= MIN_CASCADE_TILES and guarded:
        cascade, in_turn = _fit_cascade(scores, familiar, labels, fused_labels(scores.members, model.card.fusion))
    trust = trust.model_copy(update={"rules": rules, "cascade": cascade})
    rules = {
        rule: Calibration(
            temperature=fitted.temperature,
            threshold=fit_threshold(calibrated(scores, rule, trust), labels, coverage),
            cascade_threshold=fit_threshold(calibrated(in_turn, rule, trust), labels, coverage) if in_turn else None,
        )
        for rule, fitted in rules.items()
    }
    return trust.model_copy(update={"rules": rules})


def shortfalls(trust: Trust, card: Card, labels: Indices) -> list[str]:
    """What the user should know of a calibration that had too little to go on."""
    notes = []
    if trust.tiles < (needed := tiles_needed(trust.coverage)):
        notes.append(
            f"{trust.coverage * 100:g}% coverage needs {needed:,} calibration tiles, and there were {trust.tiles:,}. "
            "So `plausible` is null and no answer is `confident`. Run `histovote calibrate` with more tiles, or with "
            "a lower --coverage."
        )
    if lacking := [name for label, name in enumerate(card.classes) if label not in labels]:
        notes.append(f"The calibration tiles have no {', '.join(lacking)}: coverage says nothing of such tiles.")
    if trust.rejection and trust.rejection.min_stain is None:
        notes.append("The calibration tiles are not all coloured like H&E, so no tile is rejected for its stain.")
    if trust.rejection and not trust.rejection.probes:
        notes.append(
            f"Rejection goes by colour and focus alone. To use texture it needs {MIN_TILES} calibration tiles with "
            "tissue, and a member with a `features` output."
        )
    return notes


def fit_temperature(logits: Floats, labels: Indices) -> float:
    """The temperature at which these labels are likeliest.

    Half a mistake is spread over the tiles' runners-up, or a set with no mistakes would ask for certainty.
    """
    rows = np.arange(len(labels))
    others = logits.copy()
    others[rows, labels] = -np.inf
    slip = 0.5 / (len(labels) + 1)
    wanted = ((1 - slip) * logits[rows, labels] + slip * others.max(1)).mean(dtype=np.float64)
    # The loss is least where the logit that the probabilities expect equals the one observed, and that falls with heat.
    low, high = 0.05, 100.0
    for _ in range(30):
        middle = math.sqrt(low * high)
        expected = (softmax(logits / np.float32(middle)) * logits).sum(1).mean(dtype=np.float64)
        low, high = (middle, high) if expected > wanted else (low, middle)
    return float(f"{high:.5g}")


def fit_threshold(probabilities: Floats, labels: Indices, coverage: float) -> float | None:
    """The probability from which a class must be plausible, for a new tile's set to hold its true class this often."""
    if len(labels) < tiles_needed(coverage):
        return None
    rows, likeliest = np.arange(len(labels)), probabilities.argmax(1)
    # The likeliest class is in every set, whatever its probability.
    truth = np.where(likeliest == labels, 1, probabilities[rows, labels])
    conformal = np.sort(truth)[max(1, math.floor((len(labels) + 1) * (1 - coverage) + 1e-9)) - 1]
    # That rests on a handful of mistakes, and may be lucky. Anything lower keeps its promise, so it is also held to
    # what all the tiles' probabilities expect to miss, and kept from ever calling a coin toss `confident`.
    others = np.sort(probabilities[likeliest[:, None] != np.arange(probabilities.shape[1])])
    missed = others.cumsum(dtype=np.float64) / len(labels)
    expected = others[missed > EXPECTED_MISSES * (1 - coverage)].min(initial=1)
    return float(f"{min(conformal * (1 - 1e-4), expected * (1 - 1e-4), 10 * (1 - coverage), 0.5):.6g}")


def _fit_cascade(scores: Scores, familiar: Flags, labels: Indices, together: Indices) -> tuple[Cascade, Scores]:
    """Let the first member take tiles from its surest down, until it costs too much. Also gives the scores then."""
    first = scores.members[:, 0]
    temperature = fit_temperature(floored_log(first), labels)
    sure = sureness(first, temperature)
    order = np.flatnonzero(familiar)[np.argsort(-sure[familiar], kind="stable")]
    lost = np.cumsum(((together == labels).astype(int) - (first.argmax(1) == labels))[order])
    changed = np.cumsum((first.argmax(1) != together)[order])
    too_far = order[(lost > CASCADE_LOSS * len(labels)) | (changed > CASCADE_CHANGES * len(labels))]
    threshold = max(MIN_SURE, min(1.0, float(sure[too_far[0]]) + 1e-6)) if len(too_far) else MIN_SURE
    alone = familiar & (sure >= threshold)
    members = scores.members.copy()
    members[alone, 1:] = 0
    cascade = Cascade(temperature=temperature, sure=threshold, share=round(float(alone.mean()), 4))
    return cascade, replace(scores, members=members, cascaded=np.ones_like(alone))
