"""Running the members on tiles, all of them or as a cascade, and screening the tiles as they pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from histovote.arrays import Flags, Floats, Pixels
from histovote.errors import InputError, ModelError
from histovote.imaging.stain import normalise
from histovote.model.card import Card
from histovote.model.fusion import floored_log, softmax
from histovote.model.ood.image_stats import ImageStats, image_stats
from histovote.model.ood.rejection import probe_scores, read_probes, reject, stain_penalty
from histovote.model.scores import Scores
from histovote.model.trust import Cascade, Rejection
from histovote.runtime.engine import Engine
from histovote.runtime.threads import pool


@dataclass(frozen=True, eq=False)
class Reading:
    """What some members made of some tiles."""

    probabilities: Floats
    """`[N,M,C]`"""
    features: dict[int, Floats]
    """By each member's place in the card, for those that have probes."""
    maps: dict[int, Floats]
    """Likewise `[N,h,w,C]` class maps, where they were asked for and the graph has them."""


class Scorer:
    """Turns tiles into `Scores`, as a card says."""

    def __init__(self, engine: Engine, folder: Path, card: Card) -> None:
        self.engine = engine
        self._card = card
        self._cascade = card.trust and card.trust.cascade
        self._rejection = (card.trust and card.trust.rejection) or Rejection()
        self._probes = read_probes(folder / self._rejection.probes.file) if self._rejection.probes else {}

    def score(self, tiles: Pixels, cascade: bool) -> Scores:
        if cascade and self._cascade:
            return self._score_in_turn(*self._prepare(tiles), self._cascade)
        stained = self._stain(tiles)
        # An idle thread measures the looks while the members run.
        measuring = pool().submit(image_stats, tiles)
        reading = self._read(stained, range(len(self._card.members)))
        return self._score_together(reading, image_stats(tiles) if measuring.cancel() else measuring.result())

    def score_with_maps(self, tiles: Pixels) -> tuple[Scores, dict[int, Floats]]:
        tiles, stats = self._prepare(tiles)
        reading = self._read(tiles, range(len(self._card.members)), "class_maps")
        return self._score_together(reading, stats), reading.maps

    def survey(self, tiles: Pixels) -> tuple[Scores, Flags]:
        """Every member's scores, and which tiles the first finds familiar: what a cascade is fitted on."""
        tiles, stats = self._prepare(tiles)
        reading = self._read(tiles, range(len(self._card.members)))
        return self._score_together(reading, stats), self._is_familiar(reading, stats)

    def check_probes(self, tiles: Pixels) -> None:
        """Raise ModelError unless the probes fit the members' features."""
        if not (probes := self._rejection.probes):
            return
        outputs = self.engine.run(tiles)
        kinds = max((weights.shape[-1:] for weights in self._probes.values()), default=())
        wanted = {n: (out["features"].shape[1] + 1, *kinds) for n, out in enumerate(outputs) if "features" in out}
        found = {member: weights.shape for member, weights in self._probes.items()}
        if not found or found != wanted or (probes.first_limit is not None and 0 not in found):
            raise ModelError("self_test_failed", f"The probes in {probes.file} don't fit the members' features.")

    def _prepare(self, tiles: Pixels) -> tuple[Pixels, ImageStats]:
        # Looks come from the tiles as they were, since normalising paints anything in H&E's colours.
        return self._stain(tiles), image_stats(tiles)

    def _stain(self, tiles: Pixels) -> Pixels:
        side = self._card.tile_size
        if tiles.dtype != np.uint8 or tiles.shape[1:] != (side, side, 3):
            raise InputError("bad_pixels", f"Tiles must be uint8 [N,{side},{side},3], not {tiles.dtype} {tiles.shape}.")
        return normalise(tiles, self._card.stain) if self._card.stain else tiles

    def _score_together(self, reading: Reading, stats: ImageStats) -> Scores:
        outlier_scores = probe_scores(self._probes, reading.features) if self._probes else None
        rejections = reject(stats, outlier_scores, self._rejection)
        return Scores(reading.probabilities, rejections, stats.blank, np.zeros_like(stats.blank))

    def _score_in_turn(self, tiles: Pixels, stats: ImageStats, cascade: Cascade) -> Scores:
        first = self._read(tiles, [0])
        members = np.zeros((len(tiles), len(self._card.members), len(self._card.classes)), np.float32)
        members[:, :1] = first.probabilities
        sure = sureness(members[:, 0], cascade.temperature) >= cascade.sure
        outlier_scores = np.full(len(tiles), -np.inf, np.float32)
        if len(rest := np.flatnonzero(~(sure & self._is_familiar(first, stats)))):
            others = self._read(tiles[rest], range(1, len(self._card.members)))
            members[rest, 1:] = others.probabilities
            if self._probes:
                features = {member: values[rest] for member, values in first.features.items()} | others.features
                outlier_scores[rest] = probe_scores(self._probes, features)
        return Scores(
            members, reject(stats, outlier_scores, self._rejection), stats.blank, np.ones(len(tiles), np.bool_)
        )

    def _is_familiar(self, reading: Reading, stats: ImageStats) -> Flags:
        familiar: Flags = reject(stats, None, self._rejection) == 0
        if self._rejection.probes and (limit := self._rejection.probes.first_limit) is not None:
            outlier_scores = probe_scores(self._probes, {0: reading.features[0]}) + stain_penalty(
                stats, self._rejection
            )
            familiar &= stats.blank | (outlier_scores <= limit)
        return familiar

    def _read(self, tiles: Pixels, members: Sequence[int], *more: str) -> Reading:
        outputs = self.engine.run(tiles, members, ("probabilities", "features")[: 2 if self._probes else 1] + more)
        features = {
            member: output["features"]
            for member, output in zip(members, outputs, strict=True)
            if member in self._probes
        }
        maps = {member: out["class_maps"] for member, out in zip(members, outputs, strict=True) if "class_maps" in out}
        return Reading(np.stack([output["probabilities"] for output in outputs], axis=1), features, maps)


def sureness(probabilities: Floats, temperature: float) -> Floats:
    """`[N]`: one member's calibrated probability of its likeliest class."""
    highest: Floats = softmax(floored_log(probabilities) / np.float32(temperature)).max(1)
    return highest
