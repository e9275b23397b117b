"""Where in an image the evidence for a class lies: Grad-CAM (Selvaraju et al., arXiv:1610.02391).

The graphs give every class's map beside their probabilities, so one pass answers and explains.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from histovote.arrays import Flags, Floats, Pixels
from histovote.errors import InputError, UsageError
from histovote.imaging.decode import Source
from histovote.imaging.resample import check_mpp
from histovote.model.card import Card
from histovote.model.describe import Prepared
from histovote.model.explain.overlay import draw_overlay
from histovote.model.explain.stitching import stitch
from histovote.model.fusion import has_opinion
from histovote.model.results import Identity, Result
from histovote.model.scores import Scores
from histovote.model.streaming import source_name, tile_batches
from histovote.names import FusionRule
from histovote.records import Record

if TYPE_CHECKING:
    from histovote.model.model import Model

MAX_WINDOWS = 2500
NO_MAP = "Its graph has no class maps: it was imported, or its method does not end in pooling and dense layers."

Part = tuple[Scores, dict[int, Floats]]
"""Some windows' scores, and their `[N,h,w,C]` class maps by each member's place in the card."""


class MemberMap(Record):
    """One member's map, or why it has none."""

    map: list[list[float]] | None
    reason: str | None


class Explanation(Record):
    """Evidence maps as numbers. Each runs row by row from the top left, and its cells cover the image evenly."""

    model: Identity
    fusion: FusionRule
    result: Result
    """What `predict` says of the image."""
    label: str
    """The class that the maps are for."""
    width: int
    height: int
    """The image's size in pixels."""
    fused: list[list[float]] | None
    """The mean of the members' maps. Null if no member has one."""
    members: dict[str, MemberMap]
    """From 0, no evidence, to 1, the member's strongest for this class or the image's likeliest."""


@dataclass(frozen=True, eq=False)
class Evidence:
    """One image's maps for one class. Each is `[rows,cols]`, from 0 to 1, and covers the image evenly."""

    model: Identity
    fusion: FusionRule
    result: Result
    label: str
    fused: Floats | None = field(repr=False)
    members: dict[str, Floats | None] = field(repr=False)
    """None for a member that can't give a map."""
    pixels: Pixels = field(repr=False)

    def overlay(self, member: str | None = None) -> Image.Image:
        """A member's map, or the fused one, painted over the image."""
        if member is not None:
            _check_among("member", member, list(self.members))
        values = self.fused if member is None else self.members[member]
        if values is None:
            who = "No member can give a map" if member is None else f"The member {member!r} can't give a map"
            raise InputError("no_map", f"{who}. {NO_MAP}" if member else f"{who}: their graphs have no class maps.")
        return draw_overlay(self.pixels, values)

    def record(self) -> Explanation:
        """The same as numbers, as HTTP and the command line give them."""
        members = {
            name: MemberMap.model_construct(map=_numbers(values), reason=NO_MAP if values is None else None)
            for name, values in self.members.items()
        }
        height, width = self.pixels.shape[:2]
        # Validating every number would take longer than making them.
        return Explanation.model_construct(
            model=self.model,
            fusion=self.fusion,
            result=self.result,
            label=self.label,
            width=width,
            height=height,
            fused=_numbers(self.fused),
            members=members,
        )


def explain(
    model: "Model", source: Source, label: str | None, fusion: FusionRule | None, mpp: float | None
) -> Evidence:
    """The maps for `label`, or for the image's likeliest class. Raises InputError for an image that can't be used."""
    check_choice(model.card, label)
    rule = model.rule(fusion)
    image = Prepared(0, source_name(source), model.prepare(source, None if mpp is None else check_mpp(mpp)))
    check_size(image)
    return gather(model, image, [model.score_with_maps(tiles) for tiles in tile_batches([image.windows])], label, rule)


def check_choice(card: Card, label: str | None, member: str | None = None) -> None:
    """Refuse a class or a member that the model lacks."""
    if label is not None:
        _check_among("class", label, card.classes)
    if member is not None:
        _check_among("member", member, [each.name for each in card.members])


def check_size(image: Prepared) -> None:
    if len(image.windows) > MAX_WINDOWS:
        raise InputError(
            "too_large",
            f"The image is too large to explain: it takes {len(image.windows):,} windows, and the limit is "
            f"{MAX_WINDOWS:,}. Crop it to the part that matters.",
        )


def gather(model: "Model", image: Prepared, parts: Sequence[Part], label: str | None, rule: FusionRule) -> Evidence:
    """An image's evidence, from what `score_with_maps` made of its windows, in order."""
    scores = Scores.join([each for each, _ in parts])
    result = model.describe([image], scores, fusion=rule)[0]
    likeliest = _likeliest(result)
    label = label or likeliest
    columns = [model.classes.index(name) for name in (label, likeliest)]
    # As in the result, a rejected window has no say, unless the image itself is rejected.
    heard = (scores.rejections == 0) | (result.verdict == "rejected")
    # Nor has a member that gives every class the same: stretched, its map would be noise.
    speaks = has_opinion(scores.members)
    cells = {
        number: _scaled(np.concatenate([maps[number][..., columns] for _, maps in parts]), heard & speaks[:, number])
        for number in parts[0][1]
    }
    found = dict(zip(cells, stitch(list(cells.values()), image.windows), strict=True))
    members = {member.name: found.get(number) for number, member in enumerate(model.card.members)}
    voices = [each for number, each in found.items() if speaks[:, number].any()] or list(found.values())
    fused = np.mean(voices, axis=0) if voices else None
    return Evidence(model.identity, rule, result, label, fused, members, image.windows.pixels)


def _likeliest(result: Result) -> str:
    shares = result.composition or result.probabilities or {}
    return result.label or max(shares, key=shares.__getitem__)


def _scaled(pair: Floats, heard: Flags) -> Floats:
    """The first of `[N,h,w,2]` maps, as a share of the peak of both. Stretched alone, an absent class looks present."""
    cells = np.maximum(pair, 0) * heard[:, None, None, None]
    scaled: Floats = cells[..., 0] / (cells.max() or 1)
    return scaled


def _check_among(kind: str, name: str, names: Sequence[str]) -> None:
    if name not in names:
        raise UsageError(f"bad_{kind}", f"The model has no {kind} {name[:80]!r}. It has {', '.join(map(repr, names))}.")


def _numbers(values: Floats | None) -> list[list[float]] | None:
    return None if values is None else values.astype(np.float64).round(3).tolist()
