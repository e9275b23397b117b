"""Fitting all of a model's trust: temperatures, conformal sets, the cascade, rejection and the scale check."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from histovote.arrays import Flags, Floats, Indices, Pixels
from histovote.calibration.ood import MIN_TILES, PASSES, fit_ood, joined, reference_rows
from histovote.data.grouping import group_numbers
from histovote.data.tile_store import AnyArray, in_batches, stored_image_stats
from histovote.errors import InputError, UsageError, spelled
from histovote.imaging.stain import normalise
from histovote.model.card import Card
from histovote.model.fusion import floored_log, softmax
from histovote.model.model import Model
from histovote.model.ood import reject
from histovote.model.scores import Scorer, Scores, top_probability
from histovote.model.trust import Calibration, Cascade, Probes, Rejection, Trust
from histovote.model.verdicts import calibrated
from histovote.names import FUSION_RULES, FusionRule
from histovote.progress import Advance, ignore
from histovote.runtime.tables import join, take


def fit_trust(
    model: Model,
    tiles: AnyArray,
    labels: Indices,
    folder: Path,
    coverage: float | None = None,
    seed: int = 0,
    *,
    groups: Sequence[str] | None = None,
    passes: int = PASSES,
    progress: Advance = ignore,
) -> Trust:
    """Fit a model's trust on tiles that no member was trained on. The probes' weights are written into `folder`.

    `tiles` are at the model's size, before any stain normalisation. `coverage` defaults to the highest that their
    number supports. The members run on all of them, and on at most `passes` altered copies. `groups` are their slides.
    """
    if not len(labels):
        raise InputError("no_tiles", "There are no tiles to calibrate on.")
    card = model.card

    def run(batch: Pixels) -> list[dict[str, Floats]]:
        outputs = model.engine.run(normalise(batch, card.stain))
        progress(len(batch))
        return outputs

    stats, numbers = stored_image_stats(tiles), group_numbers(groups) if groups else None
    wanted, start = np.isin(np.arange(len(labels)), reference_rows(stats)), 0
    answers, known = [], []
    for batch in in_batches(tiles):
        outputs = run(batch)
        answers.append([{"probabilities": output["probabilities"]} for output in outputs])
        known.append(take(joined([outputs]), wanted[start : start + len(batch)]))
        start += len(batch)
    has_mpp = card.mpp is not None
    rejection, scale = fit_ood(
        run, tiles, labels, stats, join(known), folder, has_mpp=has_mpp, groups=numbers, seed=seed, passes=passes
    )
    if np.argmax(sum(output["probabilities"] for output in run(np.full_like(tiles[:1], 240)))) not in labels:
        # These tiles say nothing of the class that glass falls in, so an earlier finding stands.
        earlier = (card.trust and card.trust.rejection) or Rejection()
        min_marks = None if rejection.min_marks is None else earlier.min_marks
        rejection = rejection.model_copy(update={"min_marks": min_marks})
    unchecked = Scorer(folder, card.model_copy(update={"trust": None}))
    scores = unchecked.from_outputs([join(member) for member in zip(*answers, strict=True)], stats)
    scores.rejections[:] = reject(stats, None, rejection)
    return fit_calibration(scores, labels, card.fusion, coverage, rejection, scale)


def fit_calibration(
    scores: Scores,
    labels: Indices,
    fusion: FusionRule,
    coverage: float | None = None,
    rejection: Rejection | None = None,
    scale: Probes | None = None,
) -> Trust:
    """Temperatures, conformal thresholds and the cascade, from held-out or out-of-fold scores.

    `rejection` and `scale` are recorded as they are.
    """
    coverage = supported_coverage(len(labels)) if coverage is None else coverage
    tiles_needed(coverage)
    rules = {rule: Calibration(temperature=fit_temperature(scores.fused(rule).logits, labels)) for rule in FUSION_RULES}
    trust, cascaded = Trust(tiles=len(labels), coverage=coverage, rules=rules, rejection=rejection, scale=scale), None
    # There is no cascade if only the members that it skips can detect outliers.
    first_detects = not (rejection and rejection.probes) or rejection.probes.first_limit is not None
    if scores.members.shape[1] > 1 and len(labels) >= MIN_CASCADE_TILES and first_detects:
        cascade = fit_cascade(scores, labels, calibrated(scores, fusion, trust), coverage)
        trust, cascaded = trust.model_copy(update={"cascade": cascade}), cascade_scores(scores, cascade)
    rules = {
        rule: Calibration(
            temperature=fitted.temperature,
            threshold=fit_threshold(calibrated(scores, rule, trust), labels, coverage),
            cascade_threshold=fit_threshold(calibrated(cascaded, rule, trust), labels, coverage) if cascaded else None,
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
            f"a lower {spelled('coverage')}."
        )
    elif trust.coverage < COVERAGES[0] and trust.coverage == supported_coverage(trust.tiles):
        notes.append(
            f"With {trust.tiles:,} calibration tiles, the true class is among the plausible ones for "
            f"{trust.coverage:.0%} of tiles. To raise that coverage to {COVERAGES[0]:.0%}, give at least "
            f"{tiles_needed(COVERAGES[0])} tiles."
        )
    if lacking := [name for label, name in enumerate(card.classes) if label not in labels]:
        notes.append(f"The calibration tiles have no {', '.join(lacking)}: coverage says nothing of such tiles.")
    if (rejection := trust.rejection) and (rejection.min_stain is None or rejection.max_brown is None):
        effect = "no tile is rejected for its stain"
        if rejection.max_brown is not None:
            effect = "the test of a tile's stain looks only for brown"
        elif rejection.min_stain is not None:
            effect = "the test of a tile's stain does not look for brown"
        notes.append(f"The calibration tiles are not all coloured like H&E, so {effect}.")
    if not (trust.rejection and trust.rejection.probes):
        notes.append(
            f"Rejection goes by colour and focus alone, and tissue of another kind is not noticed. To use texture it "
            f"needs {MIN_TILES} calibration tiles with tissue, and a member with a `features` output."
        )
    if card.mpp is not None and not trust.scale:
        notes.append(
            "This model does not check from the tissue whether an image is at the wrong scale. Always give the mpp of "
            "images that don't state it."
        )
    return notes


def fit_temperature(logits: Floats, labels: Indices) -> float:
    """The temperature, from 0.05 to 100, at which these labels are likeliest.

    Half a mistake is spread over the tiles' runners-up, or a set with no mistakes would ask for certainty.
    """
    from scipy.optimize import minimize_scalar
    from scipy.special import logsumexp

    rows, values = np.arange(len(labels)), logits.astype(np.float64)
    others = values.copy()
    others[rows, labels] = -np.inf
    error_rate = 0.5 / (len(labels) + 1)
    observed = (1 - error_rate) * values[rows, labels] + error_rate * others.max(1)

    def loss(log_temperature: float) -> float:
        temperature = np.exp(log_temperature)
        return float(np.mean(logsumexp(values / temperature, axis=1) - observed / temperature))

    best = minimize_scalar(loss, bounds=np.log([0.05, 100]), method="bounded")
    return float(f"{np.exp(best.x):.5g}")


COVERAGES = (0.99, 0.98, 0.95, 0.9)


def tiles_needed(coverage: float) -> int:
    """The fewest calibration tiles that can guarantee this coverage."""
    if not 0 < coverage < 1:
        raise UsageError("bad_coverage", f"Coverage is a share between 0 and 1, such as 0.99, not {coverage}.")
    return max(1, math.ceil(coverage / (1 - coverage) - 1e-9))


def supported_coverage(tiles: int) -> float:
    """The highest of `COVERAGES` that this many calibration tiles can guarantee, or else the lowest."""
    return next((coverage for coverage in COVERAGES if tiles_needed(coverage) <= tiles), COVERAGES[-1])


def fit_threshold(probabilities: Floats, labels: Indices, coverage: float) -> float | None:
    """The probability from which a class must be plausible, for a new tile's set to hold its true class this often."""
    if len(labels) < tiles_needed(coverage):
        return None
    rows, likeliest = np.arange(len(labels)), probabilities.argmax(1)
    # The likeliest class is in every set, whatever its probability.
    truth = np.where(likeliest == labels, 1, probabilities[rows, labels])
    conformal = np.sort(truth)[max(1, math.floor((len(labels) + 1) * (1 - coverage) + 1e-9)) - 1]
    return float(f"{min(conformal * (1 - 1e-4), max_threshold(coverage)):.6g}")


def max_threshold(coverage: float) -> float:
    """A class this likely is always plausible: 3% at 99% coverage.

    The conformal threshold rests on a handful of mistakes, and may be too high by chance. For a model that is right
    more often than the coverage asks, it would even call a tie `confident`. A lower one keeps the coverage.
    """
    return min(0.5, 3 * (1 - coverage))


MIN_PROBABILITY = 0.85
"""However well the first member agrees with the rest, it never answers alone with less."""

CASCADE_LOSS = 0.001
"""The accuracy that the cascade may lose on the calibration tiles."""

CASCADE_CHANGES = 0.005
"""The share of their labels that it may change."""

CASCADE_MISSES = 0.003
"""The coverage that it may lose. Larger sets must win that back, which leaves fewer answers `confident`."""

MIN_CASCADE_TILES = 50


def fit_cascade(scores: Scores, labels: Indices, together: Floats, coverage: float) -> Cascade:
    """The lowest probability at which the first member can answer alone, within the limits above."""
    first, accepted = scores.members[:, 0], scores.rejections == 0
    temperature = fit_temperature(floored_log(first), labels)
    alone = softmax(floored_log(first) / np.float32(temperature))
    sure = alone.max(1)
    order = np.flatnonzero(accepted)[np.argsort(-sure[accepted], kind="stable")]

    def cost(worse: Flags, better: Flags | bool = False) -> Floats:
        return np.asarray((worse.astype(np.float32) - better)[order].cumsum() / np.float32(len(labels)))

    wrong = cost(*(each.argmax(1) != labels for each in (alone, together)))
    missed = cost(*(each[np.arange(len(labels)), labels] < max_threshold(coverage) for each in (alone, together)))
    changed = cost(alone.argmax(1) != together.argmax(1))
    too_far = order[(wrong > CASCADE_LOSS) | (missed > CASCADE_MISSES) | (changed > CASCADE_CHANGES)]
    threshold = max(MIN_PROBABILITY, min(1.0, float(sure[too_far[0]]) + 1e-6)) if len(too_far) else MIN_PROBABILITY
    return Cascade(temperature=temperature, sure=threshold, share=round((accepted & (sure >= threshold)).mean(), 4))


def cascade_scores(scores: Scores, cascade: Cascade) -> Scores:
    """The scores that the cascade would have given."""
    members, accepted = scores.members.copy(), scores.rejections == 0
    members[accepted & (top_probability(members[:, 0], cascade.temperature) >= cascade.sure), 1:] = 0
    return replace(scores, members=members, cascaded=np.ones_like(accepted))
