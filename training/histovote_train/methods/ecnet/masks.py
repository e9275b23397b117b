"""Images with nucleus masks: finding the pairs, reading them, and cutting patches to train on."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from histovote.arrays import Flags, Pixels
from histovote.errors import InputError
from histovote.imaging.decode import read_image
from histovote.imaging.files import find_images
from histovote.imaging.resample import resize
from histovote.imaging.stain import StainTarget, normalise

_LOSSLESS = ("PNG", "TIFF", "BMP")
_MOST_NUCLEI = 0.75
"""Nuclei don't pack more closely than this, so a fuller mask is inverted or numbered from one."""
_LAYOUT = "Masks need a folder that holds images/PATIENT_NAME.* and masks/PATIENT_NAME.png."


@dataclass(frozen=True)
class Pair:
    image: Path
    mask: Path

    @property
    def patient(self) -> str:
        return self.image.stem.partition("_")[0]


def find_pairs(folder: Path) -> list[Pair]:
    if not ((folder / "images").is_dir() and (folder / "masks").is_dir()):
        raise InputError("bad_masks", f"{folder} lacks images/ or masks/. {_LAYOUT}")
    images, masks = _by_stem(folder / "images"), _by_stem(folder / "masks")
    if alone := sorted((images | masks)[stem] for stem in images.keys() ^ masks.keys()):
        raise InputError("bad_masks", f"{alone[0]} has no partner of that name ({len(alone):,} in all). {_LAYOUT}")
    return [Pair(path, masks[stem]) for stem, path in images.items()]


def split_patients(pairs: list[Pair], seed: int) -> tuple[list[Pair], list[Pair], list[Pair]]:
    """To train on, to validate (a tenth of the patients) and to test (a quarter)."""
    patients = sorted({pair.patient for pair in pairs})
    if len(patients) < 3:
        raise InputError("bad_masks", f"SrCN needs masks of 3 patients or more, not {len(patients)}. {_LAYOUT}")
    tested, validated = (max(1, round(share * len(patients))) for share in (0.25, 0.1))
    parts = np.split(np.random.default_rng(seed).permutation(patients), [tested, tested + validated])
    test, validation, train = ([pair for pair in pairs if pair.patient in part] for part in parts)
    return train, validation, test


def read_pair(pair: Pair, scale: float, stain: StainTarget | None) -> tuple[Pixels, Flags]:
    """The image and its nuclei, at the scale and in the colours of the tiles."""
    try:
        pixels = read_image(pair.image).pixels
    except InputError as error:
        raise InputError(error.code, f"{pair.image}: {error.message}") from error
    mask = read_mask(pair.mask, pixels.shape[:2])
    height, width = (max(1, round(side * scale)) for side in mask.shape)
    pixels = resize(pixels, height, width)
    mask = resize(np.dstack([mask * np.uint8(255)] * 3), height, width)[..., 0] > 127
    return normalise(pixels[None], stain)[0] if stain else pixels, mask


def read_mask(path: Path, shape: tuple[int, ...]) -> Flags:
    """Zero or transparent is background. Any other value is a nucleus, so numbered nuclei will do."""
    try:
        with Image.open(path, formats=_LOSSLESS) as image:
            if image.size[::-1] != shape:
                sizes = f"{image.width}x{image.height} px, and its image is {shape[1]}x{shape[0]}"
                raise InputError("bad_masks", f"{path} is {sizes}.")
            marked, bands = np.atleast_3d(np.asarray(image)) != 0, image.getbands()
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError("bad_masks", f"{path} can't be read as a mask: save it as PNG, TIFF or BMP.") from error
    if bands[-1] == "A":
        marked = marked[..., :-1] if marked[..., -1].all() else marked[..., -1:]
    nuclei: Flags = marked.any(axis=-1)
    if nuclei.mean() > _MOST_NUCLEI:
        raise InputError("bad_masks", f"{path} marks {nuclei.mean():.0%} of its pixels. Its background must be zero.")
    return nuclei


def cut_patches(images: Iterable[tuple[Pixels, Flags]], counts: Iterable[int], side: int, seed: int) -> Pixels:
    """Patches at random places and in random orientations, `[N,side,side,4]`. The last channel is the mask."""
    random, patches = np.random.default_rng(seed), []
    for (pixels, mask), count in zip(images, counts, strict=True):
        short = [(0, max(0, side - length)) for length in mask.shape]
        whole = np.pad(np.dstack([pixels, mask]), [*short, (0, 0)], mode="symmetric")
        for _ in range(count):
            top, left = (random.integers(length - side + 1) for length in whole.shape[:2])
            patch = np.rot90(whole[top : top + side, left : left + side], int(random.integers(4)))
            patches.append(patch[:: random.choice([1, -1])].copy())
    return np.stack(patches)


def _by_stem(folder: Path) -> dict[str, Path]:
    paths = find_images(folder)
    if twice := [stem for stem, count in Counter(path.stem for path in paths).items() if count > 1]:
        raise InputError("bad_masks", f"{folder} has several files named {twice[0]}, so they can't be paired.")
    return {path.stem: path for path in paths}
