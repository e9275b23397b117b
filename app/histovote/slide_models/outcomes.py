"""What a slide model learns: classes, or censored survival. Both give the gradient of their log likelihood.

Many models are fitted at once. So scores are `[K,P,N]`: K outputs of P models for N cases, and a mask, `[P,N]`, says
which cases each model learns from.
"""

from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import numpy as np
from scipy.special import expit, softmax

from histovote.arrays import Flags, Floats, Indices
from histovote.evaluation.metrics import Numbers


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
