"""All that is particular to older cards, so that their versions answer as they always did."""

from typing import TYPE_CHECKING, Any

import numpy as np

from histovote.arrays import Flags, Floats

if TYPE_CHECKING:
    from histovote.model.card import Card

_LEAST_OPINION = 1.04

_KATHER_CRC_2 = "sha256:f3e18d5a63ddd3ee2948752cddd8db0a4caeb88482d2c2993b1c76bb68fe30c6"
_KATHER_CRC_2_WARNINGS = [
    "It is for colon and rectum. It has no class for muscle or for other organs, and does not notice another organ.",
    "On a new slide, stroma, complex, lympho and debris blur into each other. Lymphocytes, debris and fat have not "
    "been measured on another cohort.",
    "With whole slides held out, a shortened form of version 1's recipe scored 83.0% (95% interval 73.0% to 88.8%). "
    "That has not been measured for this version.",
    "The other cohorts' images were also scored during development, so their figures may be a little high.",
    "A tile that is almost all glass may be called adipose. At 40x, the inside of a fat cell is called empty.",
]
"""A published card can't change, since its hash is the version's identity. These join its warnings when it is read."""


def upgrade(card: dict[str, Any], digest: str) -> dict[str, Any]:
    """Give a valid older card's fields, in place, all that the present format would state."""
    if card["format"] == 1:
        for member in card["members"]:
            match card["recipe"].get("members"):
                case dict(recipes) if isinstance(recipe := recipes.get(member["name"]), dict):
                    member["abstains"] |= recipe.get("abstain") is True
        if trust := card["trust"]:
            trust["geometric_mean"] = False
            if trust["rejection"]:
                trust["rejection"]["passes_faded"] = False
    match card["metrics"]:
        case {"caveats": list(caveats)} if digest == _KATHER_CRC_2:
            card["metrics"]["caveats"] = [*_KATHER_CRC_2_WARNINGS, *caveats]
    match card["metrics"]:
        case {"caveats": list(caveats), "external": dict(cohorts)}:
            card["metrics"]["caveats"] = [f"{each}{_colour_alone(str(each), cohorts)}" for each in caveats]
    return card


def voters(card: "Card", members: Floats) -> Flags:
    """`[N,M]`: which members have a vote. One of `kather-crc@1` was trained to abstain, by giving all classes alike."""
    votes = np.ones(members.shape[:2], np.bool_)
    for number, member in enumerate(card.members):
        if member.abstains:
            votes[:, number] = members[:, number].max(1) > _LEAST_OPINION * members[:, number].min(1)
    return votes


def _colour_alone(caveat: str, cohorts: dict[str, Any]) -> str:
    """Format 2 gave another cohort's accuracy without what colour alone scores there."""
    for name, figures in cohorts.items():
        match figures:
            case {"colour_baseline": float(colour), "caveats": list(own)} if f" images of {name}, it is " in caveat:
                stored = (each for each in map(str, own) if each.startswith("Colour alone"))
                return " " + next(stored, f"Colour alone scores {colour:.1%} when cross-validated on these tiles.")
    return ""
