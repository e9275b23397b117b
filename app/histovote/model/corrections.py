"""Applying a correction: a head that says, for each tile, which of the user's labels it takes, or that it takes none.

The head reads every member's features and answer, and the tile's colour. Far from the labelled tiles it gives all its
weight to "unchanged", so the members' answers and their calibration stand there. `heads/adaptation/` fits it.
"""

from collections.abc import Sequence

import numpy as np

from histovote.arrays import Floats, Pixels
from histovote.model.card import Card, Correction
from histovote.model.fusion import floored_log
from histovote.model.legacy import abstentions
from histovote.runtime.cpu import Outputs

COLOUR_WIDTH = 3
_DENSITIES = -np.log((np.arange(256, dtype=np.float32) + 1) / 256)


def stain_colours(tiles: Pixels) -> Floats:
    """`[N,3]`: the stain's strength, and how much red and blue it absorbs, beside that. Part of card format 3.

    Dense pixels count most, so the glass in a tile hardly matters. The networks were trained to ignore all three.
    """
    step = max(1, tiles.shape[1] // 48)
    densities = _DENSITIES[tiles[:, ::step, ::step]] + np.float32(1e-3)
    weights = densities.mean(3, keepdims=True)
    red, green, blue = ((densities * weights).sum((1, 2)) / weights.sum((1, 2))).T
    strength = (red + green + blue) / 3
    hues = (np.stack([red, blue], axis=1) - strength[:, None]) / strength.clip(0.3)[:, None]  # Bare glass has no hue.
    return np.column_stack([0.22 * np.log(strength + 0.05), hues])


def features_of(member: Outputs) -> Floats:
    """Log probabilities stand in for features that a member lacks."""
    return member["features"] if "features" in member else floored_log(member["probabilities"])


def head_input(features: Sequence[Floats], probabilities: Floats, colours: Floats) -> Floats:
    """What a correction's head reads. `probabilities`, the mean of the members', are sharpened to name the answer."""
    answer = np.square(probabilities)
    return np.hstack([*features, answer / np.linalg.norm(answer, axis=1, keepdims=True), colours], dtype=np.float32)


def corrected_members(card: Card, correction: Correction, members: Floats, shares: Floats) -> Floats:
    """`[N,M,C]` probabilities, of which each label takes its share. `shares` is the head's answer."""
    taken = _by_class(card, correction, members.shape[2], shares)
    mixed: Floats = _widened(members, taken.shape[1], 0) * shares[:, -1, None, None] + taken[:, None]
    if (abstained := abstentions([each.abstains for each in card.members], members)) is not None:
        mixed[abstained] = 1 / taken.shape[1]
    return mixed


def corrected_maps(card: Card, correction: Correction, member: Outputs, shares: Floats) -> Floats:
    """A member's `[N,h,w,C]` class maps, where the evidence for its answer passes to the labels that replace it.

    Other classes keep theirs, so fat at the edge of a tile of muscle is still fat.
    """
    taken = _by_class(card, correction, member["probabilities"].shape[1], shares)[:, None, None]
    answer = _widened(member["probabilities"], taken.shape[3], 0)[:, None, None]
    lowest = member["class_maps"].min(3, keepdims=True).clip(max=0)
    maps = _widened(member["class_maps"], taken.shape[3], lowest)
    gained = taken * np.maximum((maps * answer).sum(3, keepdims=True) - maps, 0)
    lost = (taken.sum(3, keepdims=True) - taken) * answer * (maps - lowest)
    moved: Floats = maps + gained - lost
    return moved


def _by_class(card: Card, correction: Correction, known: int, shares: Floats) -> Floats:
    taken = np.zeros((len(shares), known + correction.added), np.float32)
    taken[:, [card.classes.index(name) for name in correction.labels]] = shares[:, :-1]
    return taken


def _widened(values: Floats, classes: int, fill: Floats | float) -> Floats:
    added = np.broadcast_to(np.float32(fill), (*values.shape[:-1], classes - values.shape[-1]))
    return np.concatenate([values, added], axis=-1)
