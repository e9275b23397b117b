"""Divides LC25000's colon images by original into a half that may choose settings and a half for the report."""

from pathlib import Path

import numpy as np

from histovote.data.labelled import LabelledTiles, read_labelled

CLASSES = {"colon_aca": "tumor", "colon_n": "mucosa"}
MPP = 0.8
"""A guess from the size of its nuclei."""


def halves(folder: Path) -> tuple[LabelledTiles, LabelledTiles]:
    """The originals that may choose settings, and those kept for the report."""
    data = read_labelled(folder.resolve() / "lc25000_colon" / "labels.csv").at_scale(MPP)
    odd = np.unique(data.groups or (), return_inverse=True)[1] % 2 == 1
    return data.subset(np.flatnonzero(odd)), data.subset(np.flatnonzero(~odd))
