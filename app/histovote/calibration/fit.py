"""Fitting a model's trust on labelled tiles that no member trained on.

Temperature scaling follows Guo et al. (ICML 2017), and the sets are split conformal prediction on the true class's
probability (Sadinle, Lei and Wasserman, JASA 2019).
"""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from histovote.arrays import Flags, Floats, Indices, Pixels
from histovote.calibration.ood.fit import MIN_TILES, PASSES, fit_ood
from histovote.data.tile_store import Rows, in_batches
from histovote.errors import InputError, UsageError
from histovote.imaging.stain import normalise
from histovote.model.card import Card
from histovote.model.fusion import floored_log, softmax
from histovote.model.model import Model
from histovote.model.ood.image_stats import ImageStats, image_stats
from histovote.model.ood.rejection import reject
from histovote.model.scores import Scores
from histovote.model.scoring import top_probability
from histovote.model.trust import Calibration, Cascade, Probes, Rejection, Trust
from histovote.model.verdicts import calibrated
from histovote.names import FUSION_RULES, FusionRule

COVERAGES = (0.99, 0.98, 0.95, 0.9)

MIN_SURE = 0.85
"""However well the first member agrees with the rest, it never answers alone with less."""

CASCADE_LOSS = 0.001
"""The accuracy that the cascade may lose on the calibration tiles."""

CASCADE_CHANGES = 0.005
"""The share of their labels that it may change."""

CASCADE_MISSES = 0.003
"""The coverage that it may lose. Larger sets must win that back, which leaves fewer answers `confident`."""

MIN_CASCADE_TILES = 50


def tiles_needed(coverage: float) -> int:
    """The fewest calibration tiles that can promise this coverage."""
    if not 0 < coverage < 1:
        raise UsageError("bad_coverage", f"Coverage is a share between 0 and 1, such as 0.99, not {coverage}.")
    return max(1, math.ceil(coverage / (1 - coverage) - 1e-9))


def supported_coverage(tiles: int) -> float:
    """The highest of `COVERAGES` that this many calibration tiles can promise, or else the lowest."""
    return next((coverage for coverage in COVERAGES if tiles_needed(coverage) <= tiles), COVERAGES[-1])


def fit_trust(
    model: Model,
    tiles: Rows,
    labels: Indices,
    folder: Path,
    coverage: float | None = None,
    seed: int = 0,
    *,
    out_of_fold: Floats | None = None,
    passes: int = PASSES,
) -> Trust:
    """Fit temperatures, conformal thresholds, the cascade, rejection and the scale check. Arrays go into `folder`.

    `tiles` are at the model's size, before any stain normalisation. Either no member was trained on them, or
    `out_of_fold` holds `[N,M,C]` probabilities from cross-validation. `coverage` defaults to the highest that the
    number of tiles supports. To fit the probes, the members run on at most `passes` altered copies of tiles.
    """
    if not len(labels):
        raise InputError("no_tiles", "There are no tiles to calibrate on.")
    card = model.card

    def run(batch: Pixels) -> list[dict[str, Floats]]:
        return model.engine.run(normalise(batch, card.stain) if card.stain else batch)

    def probabilities(batch: Pixels) -> Floats:
        return np.stack([output["probabilities"] for output in run(batch)], axis=1)

    def features(batch: Pixels) -> dict[int, Floats]:
        return {member: output["features"] for member, output in enumerate(run(batch)) if "features" in output}

    stats = ImageStats.join([image_stats(batch) for batch in in_batches(tiles)])
    rejection, scale = fit_ood(
        features, tiles, labels, stats, folder, has_mpp=card.mpp is not None, seed=seed, passes=passes
    )
    if probabilities(np.full_like(tiles[:1], 240)).sum(1).argmax() not in labels:
        # These tiles say nothing of the class that glass falls in, so an earlier finding stands.
        earlier = (card.trust and card.trust.rejection) or Rejection()
        min_marks = None if rejection.min_marks is None else earlier.min_marks
        rejection = rejection.model_copy(update={"min_marks": min_marks})
    members = np.concatenate([*map(probabilities, in_batches(tiles))]) if out_of_fold is None else out_of_fold
    rejected = reject(stats, None, rejection) > 0
    return fit_calibration(members, labels, card.fusion, coverage, rejection=rejection, scale=scale, rejected=rejected)


def fit_calibration(
    members: Floats,
    labels: Indices,
    fusion: FusionRule,
    coverage: float | None = None,
    *,
    rejection: Rejection | None = None,
    scale: Probes | None = None,
    rejected: Flags | None = None,
) -> Trust:
    """Temperatures, conformal thresholds and the cascade, from `[N,M,C]` probabilities of tiles that were held out.

    `rejection` and `scale` are recorded as they are. Tiles that are `rejected` never stop at the first member.
    """
    coverage = supported_coverage(len(labels)) if coverage is None else coverage
    tiles_needed(coverage)
    rules = dict.fromkeys(FUSION_RULES, Calibration())
    trust = Trust(tiles=len(labels), coverage=coverage, rules=rules, rejection=rejection, scale=scale)
    none = np.zeros(len(labels), np.bool_)
    scores = Scores(members.astype(np.float32), none.astype(np.uint8), none, none)
    familiar = ~(none if rejected is None else rejected)

    rules = {rule: Calibration(temperature=fit_temperature(scores.fused(rule).logits, labels)) for rule in trust.rules}
    trust, in_turn = trust.model_copy(update={"rules": rules}), None
    # The cascade would let outliers through, if only the members that it spares could tell them.
    guarded = not (rejection and rejection.probes) or rejection.probes.first_limit is not None
    if members.shape[1] > 1 and len(labels) >= MIN_CASCADE_TILES and guarded:
        cascade = _fit_cascade(scores, familiar, labels, calibrated(scores, fusion, trust), coverage)
        trust, in_turn = trust.model_copy(update={"cascade": cascade}), _in_turn(scores, familiar, cascade)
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
    elif trust.coverage < COVERAGES[0] and trust.coverage == supported_coverage(trust.tiles):
        notes.append(
            f"With {trust.tiles:,} calibration tiles, the true class is among the plausible ones for "
            f"{trust.coverage:.0%} of tiles. To raise that coverage to {COVERAGES[0]:.0%}, give at least "
            f"{tiles_needed(COVERAGES[0])} tiles."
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
    return float(f"{min(conformal * (1 - 1e-4), _ceiling(coverage)):.6g}")


def _ceiling(coverage: float) -> float:
    """A class this likely is always plausible: 3% at 99% coverage.

    The conformal threshold rests on a handful of mistakes, and may be lucky. For a model that is right more often than
    the coverage asks, it would even call a coin toss `confident`. Anything lower keeps its promise.
    """
    return min(0.5, 3 * (1 - coverage))


def _fit_cascade(scores: Scores, familiar: Flags, labels: Indices, together: Floats, coverage: float) -> Cascade:
    """Let the first member take tiles from its surest down, until that costs too much of what all members achieve."""
    first = scores.members[:, 0]
    temperature = fit_temperature(floored_log(first), labels)
    alone = softmax(floored_log(first) / np.float32(temperature))
    sure = alone.max(1)
    order = np.flatnonzero(familiar)[np.argsort(-sure[familiar], kind="stable")]

    def cost(worse: Flags, better: Flags | bool = False) -> Floats:
        total: Floats = (worse.astype(np.float32) - better)[order].cumsum(dtype=np.float32) / np.float32(len(labels))
        return total

    wrong = [probabilities.argmax(1) != labels for probabilities in (alone, together)]
    missed = [probabilities[np.arange(len(labels)), labels] < _ceiling(coverage) for probabilities in (alone, together)]
    changed = alone.argmax(1) != together.argmax(1)
    too_far = order[
        (cost(*wrong) > CASCADE_LOSS) | (cost(*missed) > CASCADE_MISSES) | (cost(changed) > CASCADE_CHANGES)
    ]
    threshold = max(MIN_SURE, min(1.0, float(sure[too_far[0]]) + 1e-6)) if len(too_far) else MIN_SURE
    return Cascade(temperature=temperature, sure=threshold, share=round((familiar & (sure >= threshold)).mean(), 4))


def _in_turn(scores: Scores, familiar: Flags, cascade: Cascade) -> Scores:
    """The scores that the cascade would have given."""
    members = scores.members.copy()
    members[familiar & (top_probability(members[:, 0], cascade.temperature) >= cascade.sure), 1:] = 0
    return replace(scores, members=members, cascaded=np.ones_like(familiar))
