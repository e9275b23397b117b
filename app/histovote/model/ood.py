"""Out-of-distribution tests: which tiles a model does not know, from their image statistics and the members' features.

Neither is enough alone. Members that were trained to ignore a lab's colours can hardly tell H&E from another stain,
and colours can't tell tissue from a pink flower.

Novelty is the logarithm of what the calibration rows' first principal components leave unexplained (the residual of
Wang et al., "ViM", CVPR 2022). The scale is set on held-out groups: 0 is their median, and 1 in 20 of them is over 1.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from histovote.arrays import Flags, Floats
from histovote.errors import ModelError
from histovote.model.image_stats import ImageStats
from histovote.model.integrity import open_archive
from histovote.model.trust import Probes, Rejection

REASONS = {
    "": "",
    "colourless": "It has no colour: it may be a greyscale image or a document.",
    "stain": "Its colours are not those of H&E: it may be another stain, or a photograph.",
    "blank": "It is blank, and the model has no class for empty glass.",
    "blur": "It is too blurred to classify.",
    "noise": "It looks like noise, not tissue.",
    "unfamiliar": "Its texture is unlike the tissue that the model was trained on.",
}
"""For rejection. Stored scans hold a reason's place here."""

REASON_CODES = tuple(REASONS)

WRONG_SCALE = (
    "The image states no scale, and its tissue does not look like the scale that was assumed. "
    "Give its mpp (micrometres per pixel): about 0.25 at 40x, 0.5 at 20x, 1 at 10x and 2 at 5x."
)

SENTENCES = {code: sentence or None for code, sentence in REASONS.items()} | {
    "scale": WRONG_SCALE,
    "unlike": "It is unlike the tiles that the model was calibrated on: it may be of another organ, lab or scale.",
    "slide": "The slide as a whole is unlike the model's tissue.",
}
"""For every code in a `Judgement`. The last three leave a tile its label, and make it `uncertain`."""

Features = Mapping[int, Floats]
"""`[N,F]` for each member that has features, by its place in the card."""


@dataclass(frozen=True, eq=False)
class Subspace:
    """Where one member's features of the calibration rows lie."""

    mean: Floats
    deviation: Floats
    components: Floats
    """`[K,F]`, orthonormal, of the standardised features."""
    marks: Floats
    """The log residuals whose novelty is 0 and 1."""

    def log_residuals(self, features: Floats) -> Floats:
        scaled = (features - self.mean) / self.deviation
        # Row by row: one large product would wake BLAS's threads, which then spin on the members' cores.
        inside = np.vecdot(scaled[:, None], self.components)
        logs: Floats = np.log(np.maximum(np.vecdot(scaled, scaled) - np.vecdot(inside, inside), 1e-6))
        return logs


@dataclass(frozen=True, eq=False)
class Reference:
    """A set of known rows, as a subspace for each member."""

    members: dict[int, Subspace]

    def novelty(self, features: Features) -> Floats:
        """`[N]`: the mean over those members that are given."""
        spaces = [(self.members[member], values) for member, values in features.items()]
        each = [(space.log_residuals(values) - space.marks[0]) / np.ptp(space.marks) for space, values in spaces]
        mean: Floats = np.mean(each, axis=0, dtype=np.float32)
        return mean

    def write(self, path: Path) -> None:
        arrays: dict[str, Any] = {
            f"{member}.{name}": values for member, space in self.members.items() for name, values in vars(space).items()
        }
        np.savez(path, allow_pickle=False, **arrays)

    @classmethod
    def read(cls, path: Path) -> Self:
        with open_archive(path) as archive:
            members, names = {int(key.split(".")[0]) for key in archive}, Subspace.__annotations__
            return cls({member: Subspace(*(archive[f"{member}.{name}"] for name in names)) for member in members})


CLEAR_STAIN = 0.3
"""Below this, a weak stain adds to the probes' score: the most, `MAX_STAIN_PENALTY`, at the stain's own limit."""

MAX_STAIN_PENALTY = 0.25


class Checks:
    """A model's tests of tiles. `features` are those of all `members`, or the first's where the cascade stopped."""

    def __init__(self, folder: Path, rejection: Rejection, scale: Probes | None) -> None:
        self._rejection, self._scale = rejection, scale
        self._probes = read_probes(folder / rejection.probes.file) if rejection.probes else {}
        self._scale_probes = read_probes(folder / scale.file) if scale else {}
        files = rejection.novelty.files if rejection.novelty else []
        self._references = [Reference.read(folder / file) for file in files]
        self.members = list(self._probes)

    def rejections(self, stats: ImageStats, features: Features) -> NDArray[np.uint8]:
        """The cascade stops only at tiles that have passed the first member's own probes."""
        probed = features and len(features) == len(self.members)
        return reject(stats, probe_scores(self._probes, features) if probed else None, self._rejection)

    def wrong_scale(self, stats: ImageStats, features: Features) -> Flags | None:
        """Which tiles look more or less magnified than the model's own. Glass looks the same at any scale."""
        if not (scale := self._scale) or not features:
            return np.zeros_like(stats.blank) if scale else None
        alone = len(features) < len(self._scale_probes)
        limit = scale.first_limit if alone and scale.first_limit is not None else scale.limit
        return ~stats.blank & (probe_scores(self._scale_probes, features) > limit)

    def dab(self, stats: ImageStats) -> Flags | None:
        return None if self._rejection.max_brown is None or self._rejection.knows_dab else stats.dab

    def novelty(self, features: Features) -> Floats | None:
        return np.min([each.novelty(features) for each in self._references], axis=0) if self._references else None

    def first_accepts(self, stats: ImageStats, features: Features) -> Flags:
        """Which tiles are ordinary enough for the first member to answer alone."""
        accepted: Flags = reject(stats, None, self._rejection) == 0
        if self._rejection.probes and (limit := self._rejection.probes.first_limit) is not None:
            usual = probe_scores(self._probes, features) + stain_penalty(stats, self._rejection) <= limit
            if self._rejection.novelty:
                usual &= np.asarray(self.novelty(features)) <= self._rejection.novelty.limit
            accepted &= stats.blank | usual
        return accepted

    def check_widths(self, widths: Mapping[int, int]) -> None:
        """Raise ModelError unless all that was fitted takes features of these widths, by member."""
        for probes, loaded in ((self._rejection.probes, self._probes), (self._scale, self._scale_probes)):
            kinds = max((weights.shape[-1:] for weights in loaded.values()), default=())
            wanted = {member: (width + 1, *kinds) for member, width in widths.items()}
            found = {member: weights.shape for member, weights in loaded.items()}
            if probes and (not found or found != wanted or (probes.first_limit is not None and 0 not in found)):
                raise ModelError("self_test_failed", f"The probes in {probes.file} don't fit the members' features.")
        for reference in self._references:
            if not self._probes or {member: len(each.mean) for member, each in reference.members.items()} != widths:
                raise ModelError("self_test_failed", "The reference for novelty doesn't fit the members' features.")


def read_probes(path: Path) -> dict[int, Floats]:
    """Each probed member's weights, by its place in the card."""
    with open_archive(path) as archive:
        return {int(name): values for name, values in archive.items()}


def probe_scores(weights: Mapping[int, Floats], features: Features) -> Floats:
    """`[N]`: the members' mean score for each tile, on the probe where it is highest."""
    # Row by row: one large product would wake BLAS's threads, which then spin on the members' cores.
    total = sum(features[member][:, None] @ weights[member][:-1] + weights[member][-1] for member in features)
    outlier_scores: Floats = np.asarray(total).max((1, 2)) / len(features)
    return outlier_scores


def stain_penalty(stats: ImageStats, rejection: Rejection) -> Floats:
    """`[N]`: what a tile's colours add to its outlier score."""
    if rejection.min_stain is None:
        return np.zeros_like(stats.stain)
    weakness = (CLEAR_STAIN - _stain(stats, rejection)) / np.float32(CLEAR_STAIN - rejection.min_stain)
    added: Floats = MAX_STAIN_PENALTY * np.clip(weakness, 0, 1)
    return added


def reject(stats: ImageStats, outlier_scores: Floats | None, rejection: Rejection) -> NDArray[np.uint8]:
    """`[N]`: each tile's reason, as an index into `REASONS`. Where several apply, the plainest is given."""
    reasons = np.zeros(len(stats.blank), np.uint8)
    if rejection.probes and outlier_scores is not None:
        unfamiliar = outlier_scores + stain_penalty(stats, rejection) > rejection.probes.limit
        reasons[unfamiliar] = REASON_CODES.index("unfamiliar")
    for reason, values, limit, breaks in (
        ("blur", stats.detail, rejection.min_detail, np.less),
        ("stain", stats.brown, rejection.max_brown, np.greater),
        ("stain", _stain(stats, rejection), rejection.min_stain, np.less),
        ("colourless", stats.colour, rejection.min_colour, np.less),
        ("noise", stats.grain, rejection.max_grain, np.greater),
    ):
        if limit is not None:
            reasons[breaks(values, limit)] = REASON_CODES.index(reason)
    # Glass has no stain, focus or texture to judge: the only question is whether the model has a class for it.
    reasons[stats.blank] = 0
    if rejection.min_marks is not None:
        reasons[stats.blank & (stats.marks < rejection.min_marks)] = REASON_CODES.index("blank")
    return reasons


def _stain(stats: ImageStats, rejection: Rejection) -> Floats:
    return np.where(stats.faded, np.float32(CLEAR_STAIN), stats.stain) if rejection.passes_faded else stats.stain
