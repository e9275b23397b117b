"""Stain normalisation: Reinhard, Macenko and Vahadane."""

from histovote.imaging.stain.target import StainMethod, StainTarget
from histovote.imaging.stain.tiles import fit_target, normalise

__all__ = ["StainMethod", "StainTarget", "fit_target", "normalise"]
