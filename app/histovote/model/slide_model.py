"""A loaded slide model: one answer for a bag of tiles' features, and each tile's share in it.

`tiles.onnx` turns `features` `[N,D]` into `terms` `[N,F]`. Their mean is the bag's `pooled` `[F]`, which `slide.onnx`
turns into `logits` `[K,1+M]`, of the ensemble and then each member: one for each class, or else one log hazard. It also
gives `evidence` `[K]`, the ensemble's logits less those of an average case, and `slopes` `[K,F]`, by which a tile
whose terms differ from the pooled ones has more or less than an equal share of that evidence.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from histovote.arrays import Floats
from histovote.errors import InputError, ModelError
from histovote.model.card import SlideCard, SlideTrust, Voter
from histovote.model.fusion import softmax
from histovote.model.integrity import check_files, open_archive
from histovote.model.results import Identity
from histovote.records import Record
from histovote.runtime.cpu import CpuGraph, Outputs
from histovote.runtime.graph_file import GraphFile
from histovote.runtime.threads import parallel_map

BLOCK = 2048

_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class Bag:
    slides: Sequence[tuple[int, Callable[[slice], Floats]]]
    """Each slide's number of tiles, and a function that reads some of its rows."""

    @classmethod
    def of(cls, features: Floats) -> "Bag":
        return cls([(len(features), features.__getitem__)])

    @classmethod
    def join(cls, bags: Sequence["Bag"]) -> "Bag":
        return cls([slide for bag in bags for slide in bag.slides])

    def __len__(self) -> int:
        return sum(size for size, _ in self.slides)

    def map(self, function: Callable[[Floats], _T]) -> list[_T]:
        """Apply a function to each block of rows, on all cores."""
        blocks = [(read, slice(start, start + BLOCK)) for size, read in self.slides for start in range(0, size, BLOCK)]
        return parallel_map(lambda block: function(block[0](block[1])), blocks)

    def sample(self, most: int) -> Floats:
        """About `most` rows, evenly spread, or all of them."""
        step = -(-len(self) // most)
        return np.concatenate([read(slice(None, None, step)) for _, read in self.slides])


RISK_GROUPS = ("low", "middle", "high")
UNFAMILIAR = "Its features are unlike those that the model knows: it may be another tissue, stain, scanner or scale."


class Vote(Record):
    """`label` and `probabilities` are for classes, and `risk` is for survival."""

    label: str | None = None
    probabilities: dict[str, float] = {}  # noqa: RUF012 - pydantic copies a default
    risk: float | None = None
    """The log hazard ratio to an average training patient. Higher is worse."""

    @classmethod
    def of(cls, logits: Floats, classes: list[str]) -> "Vote":
        if not classes:
            return cls(risk=float(f"{logits[0]:.6g}"))
        shares = (float(f"{each:.12g}") for each in softmax(logits.astype(np.float64)))
        return cls(label=classes[logits.argmax()], probabilities=dict(zip(classes, shares, strict=True)))


class MemberVote(Vote):
    name: str
    weight: float


class Answer(Vote):
    """For a slide or a patient. One that is rejected keeps its figures, which should not be relied on."""

    verdict: Literal["confident", "uncertain", "rejected"] | None = None
    reason: str | None = None
    plausible: list[str] | None = None
    risk_group: str | None = None
    members: list[MemberVote]

    @classmethod
    def judge(
        cls, logits: Floats, novelty: float, classes: list[str], members: list[Voter], trust: SlideTrust
    ) -> "Answer":
        """`logits` is `[1+M,K]`."""
        vote, found = Vote.of(logits[0] / trust.temperature, classes), dict[str, object]()
        if vote.risk is not None:
            found["risk_group"] = RISK_GROUPS[int(np.searchsorted(trust.risk_cuts, vote.risk))]
        elif (least := trust.threshold) is None:
            found["verdict"] = "uncertain"
        else:
            plausible = [name for name, share in vote.probabilities.items() if share >= least or name == vote.label]
            found |= {"plausible": plausible, "verdict": "confident" if len(plausible) == 1 else "uncertain"}
        if not novelty <= trust.novelty_limit:
            found |= {"verdict": "rejected", "reason": UNFAMILIAR}
        found["members"] = [
            MemberVote(name=member.name, weight=member.weight, **dict(Vote.of(own, classes)))
            for member, own in zip(members, logits[1:], strict=True)
        ]
        return cls.model_validate(dict(vote) | found)


class Familiar(NamedTuple):
    """The mean tiles of known slides. A new slide is measured by its Mahalanobis distance from them.

    The residual that `ood.py` takes for tiles lets noise through here, and nearly all slides of another organ.
    """

    centre: Floats
    axes: Floats
    """Their principal axes, each the longer the more they vary along it."""

    @classmethod
    def fit(cls, means: Floats) -> "Familiar":
        _, values, axes = np.linalg.svd(means - means.mean(0), full_matrices=False)
        ridge = 0.03 * np.square(values).sum() / means.shape[1] + 1e-12
        return cls(means.mean(0), axes * (values / np.sqrt(values**2 + ridge))[:, None])

    def novelty(self, means: Floats) -> Floats:
        offsets = (means - self.centre).astype(np.float64)
        inside = offsets @ self.axes.T
        return np.asarray(np.log(np.maximum(np.vecdot(offsets, offsets) - np.vecdot(inside, inside), 1e-9)))


class Graphs(NamedTuple):
    tiles: CpuGraph
    slide: CpuGraph

    def terms(self, features: Floats) -> Floats:
        return self.tiles.feed({"features": features}, ["terms"])["terms"]

    def pool(self, bag: Bag) -> Floats:
        return np.asarray(sum(bag.map(lambda block: self.terms(block).sum(0) / len(bag))))

    def outputs(self, pooled: Floats) -> Outputs:
        return self.slide.feed({"pooled": pooled}, self.slide.outputs)

    def self_test(self, width: int) -> Floats:
        """The logits of four tiles that only a hash and integers make, so that no library's release can change them."""
        features = np.frombuffer(hashlib.shake_128(b"bag").digest(4 * width), np.int8).reshape(4, width)
        return self.outputs(self.pool(Bag.of((features / 128).astype(np.float32))))["logits"].ravel()


class SlideModel:
    """It runs on the CPU, where a slide takes a fraction of a second. Any thread may call it."""

    def __init__(self, folder: Path, card: SlideCard, digest: str) -> None:
        check_files(folder, card, [name for name in card.files if name.endswith((".npz", "encoder.json"))])
        self.folder, self.card = folder, card
        self.identity = Identity(name=card.name, version=card.version, digest=digest)
        self.graphs = Graphs(*(CpuGraph(GraphFile(folder, name, card.files)) for name in card.graph_files))
        with open_archive(folder / card.novelty_file) as archive:
            self._familiar = Familiar(**archive)
        found = self.graphs.self_test(card.features.width)
        if len(found) != len(card.expected) or not np.allclose(found, card.expected, rtol=0.01, atol=0.01):
            raise ModelError(
                "self_test_failed", f"{self} does not give the answers that it gave when it was published."
            )

    def __reduce__(self) -> tuple[object, ...]:
        """A Dask worker loads it anew, from files that must match this card."""
        return SlideModel, (self.folder, self.card, self.identity.digest)

    def __repr__(self) -> str:
        return f"{self.card.name}@{self.card.version}"

    def predict(self, features: Floats) -> Answer:
        """For the `[N,D]` features of all of a slide's or a patient's tiles."""
        width = self.card.features.width
        try:
            features = np.asarray(features, np.float32)
        except (TypeError, ValueError) as error:
            cause = f"{self} takes one array of [N,{width}] features. For files, call histovote.scan."
            raise InputError("bad_features", cause) from error
        if features.shape[1:] != (width,) or not len(features) or not np.isfinite(features).all():
            raise InputError("bad_features", f"{self} takes finite [N,{width}] features, not {list(features.shape)}.")
        return self.answer(self.graphs.pool(Bag.of(features)))

    def answer(self, pooled: Floats) -> Answer:
        card, logits = self.card, self.graphs.outputs(pooled)["logits"].T
        novelty = self._familiar.novelty(mean_tiles(pooled[None], card.features.width))[0]
        return Answer.judge(logits, float(novelty), card.classes, card.members, card.trust)

    def shares(self, bag: Bag, pooled: Floats) -> tuple[str, Floats]:
        """What the answer leans towards, and `[N]`: how far each tile pulls that way. Their sizes add up to 1."""
        outputs, classes = self.graphs.outputs(pooled), self.card.classes
        if classes:  # The label against the next likeliest class.
            second, first = np.argsort(outputs["logits"][:, 0], kind="stable")[-2:]
            towards, lean = classes[first], np.diff(np.eye(len(classes), dtype=np.float32)[[second, first]], axis=0)[0]
        else:
            lean = np.where(outputs["logits"][:, 0] < 0, np.float32(-1), np.float32(1))
            towards = "lower risk" if lean[0] < 0 else "higher risk"
        slopes = lean @ outputs["slopes"]
        shares = np.concatenate(bag.map(lambda block: np.vecdot(self.graphs.terms(block), slopes)))
        shares += lean @ outputs["evidence"] - shares.mean()
        return towards, shares / (np.abs(shares).sum() or 1)


def mean_tiles(pooled: Floats, width: int) -> Floats:
    """What the check for unfamiliar slides reads: the first terms, which are the mean tile's features, rotated."""
    return pooled[:, : min(width, 1024)]
