"""Where in an image the evidence for a class lies: Grad-CAM (Selvaraju et al., arXiv:1610.02391).

The graphs give every class's map beside their probabilities, so one pass answers and explains.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
from PIL import Image

from histovote.arrays import Flags, Floats, Pixels
from histovote.errors import InputError, UsageError
from histovote.imaging.preview import shrink
from histovote.imaging.windows import Windows
from histovote.model.answers import ResultBuilder, answer_images
from histovote.model.card import Card
from histovote.model.legacy import voters
from histovote.model.results import Identity, Result
from histovote.model.scores import ClassMaps, Scores
from histovote.names import FusionRule
from histovote.records import Record
from histovote.runtime.work import PreparedImage

MapRows = tuple[Scores, ClassMaps]

MIN_CELLS = 16
"""The grid's cells along a window's side, unless a member's own are more."""
MAX_WINDOWS = 2500
NO_MAP = "Its graph has no class maps: it was imported, or its method does not end in pooling and dense layers."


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
        _check_among("member", member, list(self.members))
        values = self.fused if member is None else self.members[member]
        if values is None and member is None:
            raise InputError("no_map", "No member can give a map: their graphs have no class maps.")
        if values is None:
            raise InputError("no_map", f"The member {member!r} can't give a map. {NO_MAP}")
        return draw_overlay(self.pixels, values)

    def record(self) -> Explanation:
        """The same as numbers, as HTTP and the command line give them."""
        members = {
            name: MemberMap.model_construct(map=_numbers(values), reason=NO_MAP if values is None else None)
            for name, values in self.members.items()
        }
        height, width = self.pixels.shape[:2]
        own: dict[str, Any] = vars(self) | {"fused": _numbers(self.fused), "members": members}
        # Validating every number would take longer than making them.
        return Explanation.model_construct(width=width, height=height, **own)


def check_choice(card: Card, label: str | None, member: str | None = None) -> None:
    """Refuse a class or a member that the model lacks."""
    _check_among("class", label, card.classes)
    _check_among("member", member, [each.name for each in card.members])


def check_size(windows: Windows) -> Windows:
    if len(windows) > MAX_WINDOWS:
        raise InputError(
            "too_large",
            f"The image is too large to explain: it takes {len(windows):,} windows, and the limit is "
            f"{MAX_WINDOWS:,}. Crop it to the part that matters.",
        )
    return windows


def build_evidence(
    card: Card, identity: Identity, rule: FusionRule, label: str | None, images: Sequence[PreparedImage], rows: MapRows
) -> list[Evidence]:
    """The pipeline's last step for `explain`, for one image. `label` is by default its likeliest class."""
    (image,), (scores, maps) = images, rows
    result = Result.model_validate(ResultBuilder(identity.digest, rule, False, card)(images, scores)[0])
    likeliest = card.classes[answer_images(card, [image.windows], scores, rule).labels[0]]
    label = label or likeliest
    # A class that some windows of a region have is measured against itself, however small that focus is.
    reference = label if (result.composition or {}).get(label) else likeliest
    columns = [card.classes.index(name) for name in (label, reference)]
    # As in the result, a rejected window does not count, unless the image itself is rejected.
    counted = (scores.rejections == 0) | (result.verdict == "rejected")
    # Nor does a member without a vote: stretched, its map would be noise.
    answered = voters(card, scores.members)
    cells = [_scaled(values[..., columns], counted & answered[:, number]) for number, values in maps.items()]
    found = dict(zip(maps, stitch(cells, image.windows), strict=True))
    members = {member.name: found.get(number) for number, member in enumerate(card.members)}
    averaged = [each for number, each in found.items() if answered[:, number].any()] or list(found.values())
    fused = np.mean(averaged, axis=0) if averaged else None
    return [Evidence(identity, rule, result, label, fused, members, image.windows.pixels)]


def _scaled(pair: Floats, counted: Flags) -> Floats:
    """The first of `[N,h,w,2]` maps, as a share of the peak of both. Stretched alone, an absent class looks present."""
    cells = np.maximum(pair, 0) * counted[:, None, None, None]
    scaled: Floats = cells[..., 0] / (cells.max() or 1)
    return scaled


def _check_among(kind: str, name: str | None, names: Sequence[str]) -> None:
    if name is not None and name not in names:
        raise UsageError(f"bad_{kind}", f"The model has no {kind} {name[:80]!r}. It has {', '.join(map(repr, names))}.")


def _numbers(values: Floats | None) -> list[list[float]] | None:
    return None if values is None else values.astype(np.float64).round(3).tolist()


def stitch(members: Sequence[Floats], windows: Windows) -> list[Floats]:
    """`[rows,cols]` for each member's `[N,h,w]`. Overlaps are blended, and a window's mirrored part is dropped."""
    cells = max([MIN_CELLS, *(max(maps.shape[1:]) for maps in members)])
    height, width = windows.pixels.shape[:2]
    joined = []
    for maps in members:
        down = _weights(tuple(windows.tops.tolist()), windows.field[0], height, cells, maps.shape[1])
        across = _weights(tuple(windows.lefts.tolist()), windows.field[1], width, cells, maps.shape[2])
        grid = np.zeros((down[-1][0].stop, across[-1][0].stop), np.float32)
        for values, ((rows, row_weights), (cols, col_weights)) in zip(maps, product(down, across), strict=True):
            grid[rows, cols] += row_weights @ values @ col_weights.T
        joined.append(grid.clip(0, 1))
    return joined


@lru_cache(maxsize=16)
def _weights(starts: tuple[int, ...], side: int, length: int, fine: int, cells: int) -> list[tuple[slice, Floats]]:
    """For each window along one axis: the `fine` cells that it reaches, and what each takes from each of its own."""
    count = max(1, round(fine * length / side))
    # A margin that no window covers takes the nearest value.
    centres = ((np.arange(count) + 0.5) * length / count).clip(starts[0], starts[-1] + side)
    spans, weights, total = [], [], np.zeros(count)
    for start in starts:
        span = slice(centres.searchsorted(start), centres.searchsorted(start + side, "right"))
        along = (centres[span] - start) / side
        # A window sees least of what lies round its edge, so its weight falls towards it.
        weight = np.minimum(along, 1 - along) + 1e-3
        place = (along * cells - 0.5).clip(0, cells - 1)
        spans.append(span)
        weights.append(weight[:, None] * (1 - abs(place[:, None] - np.arange(cells))).clip(0))
        total[span] += weight
    return [(span, (each / total[span, None]).astype(np.float32)) for span, each in zip(spans, weights, strict=True)]


# From dark blue to yellow, ever lighter, so that the order holds for colour-blind readers and in grey print.
_STOPS = np.array([(35, 25, 95), (45, 90, 150), (25, 155, 145), (115, 205, 75), (255, 235, 30)])

RAMP: Pixels = np.stack(
    [np.interp(np.linspace(0, 1, 256), np.linspace(0, 1, len(_STOPS)), channel) for channel in _STOPS.T], axis=1
).astype(np.uint8)
"""`[256,3]`: the colours from no evidence to the strongest."""

STRENGTH = 0.55

_PALER = [min(255, round(50 + 0.91 * level)) for level in range(256)]


def draw_overlay(pixels: Pixels, values: Floats) -> Image.Image:
    """Colours over a pale grey copy, since pink and purple would distort them."""
    grey = shrink(pixels).convert("L").point(_PALER)
    heat = Image.fromarray(np.rint(values * 255).astype(np.uint8)).resize(grey.size, Image.Resampling.BILINEAR)
    heat.putpalette(RAMP.tobytes())
    return Image.blend(grey.convert("RGB"), heat.convert("RGB"), STRENGTH)
