"""What the members say of some tiles, all of them or as a cascade, before any fusion rule is chosen."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from histovote.arrays import Flags, Floats, Indices, Pixels
from histovote.errors import InputError
from histovote.imaging.stain import normalise
from histovote.model.card import Card
from histovote.model.fusion import Fused, floored_log, fuse, softmax
from histovote.model.image_stats import ImageStats, image_stats
from histovote.model.legacy import voters
from histovote.model.ood import Checks, Features
from histovote.model.trust import Cascade, Rejection
from histovote.names import FusionRule
from histovote.runtime.cpu import Outputs
from histovote.runtime.engine import Engine
from histovote.runtime.tables import join, take


@dataclass(frozen=True, eq=False)
class Scores:
    """A table with one row a tile."""

    members: Floats
    """`[N,M,C]` probabilities. A member that the cascade spared has a row of zeros."""
    rejections: NDArray[np.uint8]
    """Why each tile is rejected, as an index into `REASONS`. 0: it isn't."""
    blank: Flags
    """Which tiles show nothing but glass."""
    cascaded: Flags
    """Which tiles went through the cascade."""
    voters: Flags | None = None
    """`[N,M]`: which members have a vote. By default, all."""
    wrong_scale: Flags | None = None
    """Which tiles look more or less magnified than the model's. None for a model with no such check."""
    novelty: Floats | None = None
    """How unlike the calibration tiles each is: see `ood.py`. None for a model with no such check."""
    dab: Flags | None = None
    """Which tiles look like immunohistochemistry. None for a model that does not expect H&E."""

    @classmethod
    def of(cls, members: Floats) -> Self:
        """The scores of `[N,M,C]` probabilities alone, with nothing rejected."""
        none = np.zeros(len(members), np.bool_)
        return cls(members.astype(np.float32), none.astype(np.uint8), blank=none, cascaded=none.copy())

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, rows: slice | Indices | Flags) -> Self:
        return take(self, rows)

    def fused(self, rule: FusionRule) -> Fused:
        return fuse(self.members, rule, self.voters)

    @property
    def tissue(self) -> Flags:
        """Which tiles are neither glass nor rejected."""
        tissue: Flags = ~self.blank & (self.rejections == 0)
        return tissue

    @property
    def alone(self) -> Flags:
        """Which tiles the cascade's first member answered alone."""
        return self.cascaded & ~self.members[:, -1].any(1)


ClassMaps = dict[int, Floats]
"""`[N,h,w,C]` for each member that has them, by its place in the card."""


class Scorer:
    """Turns tiles, or the members' outputs for them, into `Scores`, as a card says."""

    def __init__(self, folder: Path, card: Card) -> None:
        self._card = card
        self._cascade = card.trust and card.trust.cascade
        rejection = (card.trust and card.trust.rejection) or Rejection()
        self._blank_only = rejection == Rejection()
        self._checks = Checks(folder, rejection, card.trust.scale if card.trust else None)
        self._outputs = ("probabilities", "features") if self._checks.members else ("probabilities",)

    def score(self, engine: Engine, tiles: Pixels, cascade: bool = False) -> Scores:
        if cascade and self._cascade:
            return self._score_in_turn(engine, tiles, self._cascade)
        outputs = engine.run(self.normalised(tiles), None, self._outputs)
        return self.from_outputs(outputs, image_stats(tiles, self._blank_only))

    def score_with_maps(self, engine: Engine, tiles: Pixels) -> tuple[Scores, ClassMaps]:
        outputs = engine.run(self.normalised(tiles), None, (*self._outputs, "class_maps"))
        maps = {number: output["class_maps"] for number, output in enumerate(outputs) if "class_maps" in output}
        return self.from_outputs(outputs, image_stats(tiles, self._blank_only)), maps

    def from_outputs(self, outputs: Sequence[Outputs], stats: ImageStats) -> Scores:
        """Scores from every member's outputs, or from the first member's where the cascade stopped at it."""
        members = np.zeros((len(stats.blank), len(self._card.members), len(self._card.classes)), np.float32)
        for number, output in enumerate(outputs):
            members[:, number] = output["probabilities"]
        checks, features = self._checks, self._features(outputs)
        return Scores(
            members,
            checks.rejections(stats, features),
            stats.blank,
            np.zeros_like(stats.blank),
            voters(self._card, members),
            checks.wrong_scale(stats, features),
            checks.novelty(features),
            checks.dab(stats),
        )

    def check_probes(self, engine: Engine) -> None:
        """Raise ModelError unless the probes fit the members' features."""
        if self._card.trust and self._card.trust.files:
            outputs = enumerate(engine.run(np.zeros((1, self._card.tile_size, self._card.tile_size, 3), np.uint8)))
            self._checks.check_widths({n: out["features"].shape[1] for n, out in outputs if "features" in out})

    def normalised(self, tiles: Pixels) -> Pixels:
        """For the members only. Statistics are of tiles as they came, since this paints anything in H&E's colours."""
        side = self._card.tile_size
        if tiles.dtype != np.uint8 or tiles.shape[1:] != (side, side, 3):
            raise InputError("bad_pixels", f"Tiles must be uint8 [N,{side},{side},3], not {tiles.dtype} {tiles.shape}.")
        return normalise(tiles, self._card.stain)

    def _score_in_turn(self, engine: Engine, tiles: Pixels, cascade: Cascade) -> Scores:
        normalised, stats = self.normalised(tiles), image_stats(tiles, self._blank_only)
        first = engine.run(normalised, [0], self._outputs)
        sure = top_probability(first[0]["probabilities"], cascade.temperature) >= cascade.sure
        stopped = sure & self._checks.first_accepts(stats, self._features(first))
        scores = self.from_outputs(first, stats)
        if len(rest := np.flatnonzero(~stopped)):
            others = engine.run(normalised[rest], range(1, len(self._card.members)), self._outputs)
            full = self.from_outputs([take(first[0], rest), *others], take(stats, rest))
            rows = np.arange(len(tiles))
            rows[rest] = len(tiles) + np.arange(len(rest))
            scores = join([scores, full])[rows]
        scores.cascaded[:] = True
        return scores

    def _features(self, outputs: Sequence[Outputs]) -> Features:
        return {number: output["features"] for number, output in enumerate(outputs) if number in self._checks.members}


def top_probability(probabilities: Floats, temperature: float) -> Floats:
    """`[N]`: one member's calibrated probability of its likeliest class."""
    highest: Floats = softmax(floored_log(probabilities) / np.float32(temperature)).max(1)
    return highest
