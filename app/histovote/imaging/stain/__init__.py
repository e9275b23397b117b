"""Stain normalisation: Reinhard, Macenko and Vahadane."""

from histovote.imaging.stain.normalisation import fit_target, normalise
from histovote.imaging.stain.target import StainMethod, StainTarget

__all__ = ["StainMethod", "StainTarget", "fit_target", "normalise"]
