"""Halves LC25000's colon images by original, and prints the half that the search never saw as a CSV.

python -m benchmarks.lc25000 DATA_FOLDER > kept.csv
histovote evaluate kept.csv
"""

import csv
import sys
from pathlib import Path

import numpy as np

from histovote.data.labelled import LabelledTiles, read_labelled

CLASSES = {"colon_aca": "tumor", "colon_n": "mucosa"}
MPP = 0.8
"""A guess from the size of its nuclei."""


def halves(folder: Path) -> tuple[LabelledTiles, LabelledTiles]:
    """The originals that the search may see, and those kept for the report."""
    data = read_labelled(folder.resolve() / "lc25000_colon" / "labels.csv").at_scale(MPP)
    odd = np.unique(data.groups or (), return_inverse=True)[1] % 2 == 1
    return data.subset(np.flatnonzero(odd)), data.subset(np.flatnonzero(~odd))


if __name__ == "__main__":
    kept = halves(Path(sys.argv[1]))[1]
    labels = [CLASSES[kept.classes[label]] for label in kept.labels]
    rows = zip(kept.paths, labels, kept.groups or (), kept.mpp or (), strict=True)
    csv.writer(sys.stdout).writerows([("path", "label", "group", "mpp"), *rows])
