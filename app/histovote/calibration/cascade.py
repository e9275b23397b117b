"""Fitting when the first member may answer alone."""

from dataclasses import replace

import numpy as np

from histovote.arrays import Flags, Floats, Indices
from histovote.calibration.conformal import max_threshold
from histovote.calibration.temperature import fit_temperature
from histovote.model.fusion import floored_log, softmax
from histovote.model.scores import Scores
from histovote.model.scoring import top_probability
from histovote.model.trust import Cascade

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
        total: Floats = (worse.astype(np.float32) - better)[order].cumsum(dtype=np.float32) / np.float32(len(labels))
        return total

    wrong = [probabilities.argmax(1) != labels for probabilities in (alone, together)]
    missed = [
        probabilities[np.arange(len(labels)), labels] < max_threshold(coverage) for probabilities in (alone, together)
    ]
    changed = alone.argmax(1) != together.argmax(1)
    too_far = order[
        (cost(*wrong) > CASCADE_LOSS) | (cost(*missed) > CASCADE_MISSES) | (cost(changed) > CASCADE_CHANGES)
    ]
    threshold = max(MIN_PROBABILITY, min(1.0, float(sure[too_far[0]]) + 1e-6)) if len(too_far) else MIN_PROBABILITY
    return Cascade(temperature=temperature, sure=threshold, share=round((accepted & (sure >= threshold)).mean(), 4))


def cascade_scores(scores: Scores, cascade: Cascade) -> Scores:
    """The scores that the cascade would have given."""
    members, accepted = scores.members.copy(), scores.rejections == 0
    members[accepted & (top_probability(members[:, 0], cascade.temperature) >= cascade.sure), 1:] = 0
    return replace(scores, members=members, cascaded=np.ones_like(accepted))
