"""A slide model's members, and what they learn: classes, or censored survival.

Many models are fitted at once. So scores are `[K,P,N]`: K outputs of P models for N cases, and a mask, `[P,N]`, says
which cases each model learns from. Weights are `[K,P,...]`. The folds of cross-validation thus share each pass over the
tiles, and yet no model sees the labels of a case that its mask leaves out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import numpy as np
import scipy.linalg
from scipy.special import expit, softmax

from histovote.arrays import Flags, Floats, Indices
from histovote.evaluation.metrics import Numbers
from histovote.progress import Advance
from histovote.slide_models.pooling import Pooled


@dataclass(frozen=True, eq=False)
class Classes:
    names: tuple[str, ...]
    labels: Indices

    penalty: ClassVar = 0.7
    """Of the ridge, for features whose mean squared length is 1."""
    curvature: ClassVar = 0.5
    """The most that the gradient changes with a score, which sets the length of a step."""

    def __getitem__(self, cases: Indices | Flags) -> "Classes":
        return Classes(self.names, self.labels[cases])

    @property
    def outputs(self) -> int:
        return len(self.names)

    @property
    def strata(self) -> Indices:
        return self.labels

    def gradient(self, scores: Floats, mask: Flags) -> Floats:
        return np.asarray((softmax(scores, axis=0) - self._truth()) * mask)

    def separate_gradients(self, scores: Floats, mask: Flags) -> Floats:
        """Each class against the rest. A score of 0 stands for the class's share of the cases."""
        truth = self._truth()
        count = (truth * mask).sum(2, keepdims=True)
        odds = (count + 0.5) / (mask.sum(1, keepdims=True, dtype=np.float32) - count + 0.5)
        return np.asarray((expit(scores + np.log(odds)) - truth) * mask)

    def _truth(self) -> Floats:
        return np.asarray(self.labels == np.arange(self.outputs)[:, None, None], np.float32)


@dataclass(frozen=True, eq=False)
class Survival:
    times: Numbers
    events: Flags

    names: ClassVar[tuple[str, ...]] = ()
    outputs: ClassVar = 1
    penalty: ClassVar = 5.0
    curvature: ClassVar = 1.5

    def __getitem__(self, cases: Indices | Flags) -> "Survival":
        return Survival(self.times[cases], self.events[cases])

    @property
    def strata(self) -> Indices:
        return self.events.astype(np.intp)

    def gradient(self, scores: Floats, mask: Flags) -> Floats:
        """Of Cox's partial likelihood, with Breslow's rule for ties: each case's expected events, less its own."""
        order = np.argsort(self.times)
        first, last = (self.times[order].searchsorted(self.times, side) for side in ("left", "right"))
        hazards, events = np.exp(scores.clip(-30, 30), dtype=np.float64) * mask, self.events & mask
        at_risk = hazards[..., order[::-1]].cumsum(-1)[..., len(order) - 1 - first]
        baseline = (events / np.maximum(at_risk, 1e-30))[..., order].cumsum(-1)[..., last - 1]
        return np.asarray(hazards * baseline - events, np.float32)

    separate_gradients = gradient


Outcome: TypeAlias = Classes | Survival

HEADS = np.array([[1, 0, 0, 0], [0, 1, 1, 1]], np.float32)
"""Which heads each attention member has: one that learns from every focus, and three for foci of several kinds."""
SCORE_LIMIT = 60.0
"""A tile's score is clipped here, so that sums of its exponential fit float32."""
STEPS = 300

_LENGTHS = np.array([[1, 1, 1, 1], [3, 4, 4, 4]], np.float32)[..., None]
"""The longest that each head's weights may be, at the first step and the last. Longer ones attend more sharply."""
_BATCH, _RATE, _MOMENTUM, _JITTER = 24, 0.3, 0.9, 0.5


def descend(gradient: Callable[[Floats], Floats], start: Floats, steps: int, least: Floats | float = -np.inf) -> Floats:
    """Nesterov's method. `gradient` is already divided by the curvature."""
    point = ahead = start
    for step in range(steps):
        last, point = point, np.maximum(ahead - gradient(ahead), least)
        ahead = point + step / (step + 3) * (point - last)
    return point


def fit_ridge(features: Floats, outcome: Outcome, masks: Flags, penalties: list[float]) -> list[tuple[Floats, Floats]]:
    """Logistic or Cox regression: weights and scores at each of these multiples of the outcome's penalty."""
    left, values, right = scipy.linalg.svd(features - features.mean(0), full_matrices=False)
    # On the principal axes the curvature is nearly diagonal, so a few dozen steps are enough. The last is a constant.
    axes = np.column_stack([left * values, np.full(len(left), 3, np.float32)])
    fitted = []
    for multiple in penalties:
        penalty = multiple * outcome.penalty * float(np.square(values).sum() / len(left)) + 1e-9
        curvature = outcome.curvature * np.square(axes).sum(0) + penalty

        def gradient(weights: Floats, penalty: float = penalty, curvature: Floats = curvature) -> Floats:
            return np.asarray((outcome.gradient(weights @ axes.T, masks) @ axes + penalty * weights) / curvature)

        weights = descend(gradient, np.zeros((outcome.outputs, len(masks), axes.shape[1]), np.float32), 40)
        fitted.append(((weights := weights[..., :-1] @ right), weights @ features.T))
    return fitted


@dataclass(frozen=True, eq=False)
class Attention:
    """Each head gives every tile a score. A member's score is the log of the mean, over tiles, of their exponentials.

    That is the likelihood ratio for a bag in which a few tiles are of another kind, and its gradient weighs the tiles
    by the softmax of their scores, as attention does.
    """

    weights: Floats
    """`[K,P,H,D]`, for whitened tiles."""
    offsets: Floats
    """`[K,P,H]`: each head's usual score for a bag, which makes heads comparable."""

    def raised(self, tiles: Floats) -> Floats:
        """`[K,P,H,T]`."""
        scores = self.weights.reshape(-1, tiles.shape[1]) @ tiles.T
        np.exp(scores.clip(-SCORE_LIMIT, SCORE_LIMIT, out=scores), out=scores)
        return np.asarray(scores.reshape(*self.offsets.shape, -1))

    def scores(self, means: Floats) -> Floats:
        """`[K,P,2,N]`, from each bag's mean of `raised`, `[K,P,H,N]`."""
        return np.asarray(np.log(HEADS @ (means * np.exp(-self.offsets, dtype=np.float64)[..., None])), np.float32)


def fit_attention(pooled: Pooled, outcome: Outcome, masks: Flags, cases: Indices, advance: Advance) -> Attention:
    """Stochastic descent on `cases`, each class against the rest. Attention starts soft, or it would fix on chance."""
    random, width = np.random.default_rng(0), pooled.tiles[0].shape[1]
    shape = outcome.outputs, len(masks), HEADS.shape[1], width

    def noise() -> Floats:  # The same for every model, so that they differ only by their cases.
        return np.asarray(random.standard_normal((shape[0], 1, *shape[2:]), np.float32) / width**0.5)

    weights = np.broadcast_to(0.5 * noise() * HEADS[1, :, None], shape)
    velocity, offsets = np.zeros(shape, np.float32), np.zeros(shape[:3], np.float32)
    for step in range(STEPS):
        batch, done = random.choice(cases, min(_BATCH, len(cases)), replace=False), step / STEPS
        tiles, mask = np.concatenate([pooled.tiles[case] for case in batch]), masks[:, batch]
        sizes = [len(pooled.tiles[case]) for case in batch]
        raised = Attention(weights + _JITTER * _length(weights) * noise(), offsets).raised(tiles)
        sums = np.add.reduceat(raised, np.cumsum([0, *sizes[:-1]]), axis=-1)
        heads = np.log(means := np.divide(sums, sizes, dtype=np.float32))
        offsets = offsets + 0.5 * (_mean(heads, mask) - offsets) * mask.any(1, keepdims=True)
        scores = Attention(weights, offsets).scores(means)
        centred = np.moveaxis(scores - _mean(scores, mask)[..., None], 2, 0)
        errors = np.stack([outcome[batch].separate_gradients(each, mask) for each in centred], 2)
        errors = (HEADS.T @ errors) * np.exp(heads - offsets[..., None] - HEADS.T @ scores)
        errors = (errors - _mean(errors, mask)[..., None]) * mask[:, None]
        raised *= np.repeat(errors / sums, sizes, axis=-1)
        velocity = _MOMENTUM * velocity + (raised.reshape(-1, len(tiles)) @ tiles).reshape(shape)
        weights = weights - _RATE * min(1, 2 * (1 - done)) * velocity / _length(velocity)
        weights *= np.minimum(1, (_LENGTHS[0] + done * (_LENGTHS[1] - _LENGTHS[0])) / _length(weights))
        advance(1)
    return Attention(weights, offsets)


def _length(vectors: Floats) -> Floats:
    return np.asarray(np.sqrt(np.vecdot(vectors, vectors))[..., None] + 1e-12)


def _mean(values: Floats, mask: Flags) -> Floats:
    """Over each model's own cases."""
    return np.asarray(np.vecdot(values, (mask / mask.sum(1, keepdims=True).clip(1)).astype(np.float32)[:, None]))
