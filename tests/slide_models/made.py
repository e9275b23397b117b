"""Made bags and slides for slide models."""

import h5py
import numpy as np
import pandas as pd

from tests.slides.makers import write_svs
from tests.synthetic import make_mosaic

WIDTH = 16


def make_bag(seed, focus=0, size=30):
    """Noise. The first `focus` rows are far out along one direction."""
    bag = np.random.default_rng(seed).standard_normal((size, WIDTH), np.float32)
    bag[:focus, :4] += 3
    return bag


def write_features(path, bag, placed=True, **about):
    """As TRIDENT does: 256 px tiles at 20x, in rows of six."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["features"] = bag
        if placed:
            file["coords"] = 256 * np.column_stack(np.divmod(np.arange(len(bag)), 6)[::-1])
            file["features"].attrs["encoder"] = about.pop("encoder", "uni")
            scale = {"patch_size": 256, "patch_size_level0": 256, "target_magnification": 20}
            file["coords"].attrs.update(scale | about)
    return path


def write_cohort(folder, count=40, seed=0):
    """Odd slides have a focus of two tiles, and die sooner. Two slides make a patient."""
    numbers = np.arange(count)
    for n in numbers:
        write_features(folder / f"s{n}.h5", make_bag(1000 * seed + n, 2 * (n % 2)))
    patients = numbers // 4 * 2 + numbers % 2
    return pd.DataFrame(
        {"slide": [f"s{n}" for n in numbers], "patient": [f"p{n}" for n in patients]}
        | {"kind": np.where(numbers % 2, "Focal", "Plain"), "months": 30 - 20 * (numbers % 2) + patients % 7}
        | {"died": (patients % 5 > 0).astype(int)}
    )


def write_slide(path, tumour, seed):
    """Four tiles of stroma, or with tumour in the top right one."""
    write_svs(path, make_mosaic([["stroma", "tumor" if tumour else "stroma"], ["stroma", "stroma"]], 224, 10 * seed))
    return path
