"""Makes the segmenter of nuclei: SrCN where there are masks to fit it on, and a threshold where there are none."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated

import keras
import numpy as np
from keras import ops
from PIL import Image
from pydantic import Field, PositiveFloat, PositiveInt

from histovote.arrays import Flags, Pixels
from histovote.errors import InputError
from histovote.files import hash_file
from histovote.imaging.decode import read_image
from histovote.imaging.files import find_images
from histovote.imaging.resample import resize
from histovote.imaging.stain import StainTarget, fit_target, normalise
from histovote.recipes.dataset import sample
from histovote.records import Record
from histovote_train.fitting import Examples
from histovote_train.networks.ecnet import Haematoxylin, build_srcn, edge_window, srcn_segmenter, threshold_segmenter
from histovote_train.run import Run, short_hash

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


Magnification = Annotated[float, Field(ge=2, le=100)]


class Options(Record):
    """The `[options]` of the method `ecnet`."""

    masks: str | None = None
    """A folder of images/ and masks/ to train SrCN on."""
    magnification: Magnification = 20
    """Of the model's tiles. It sets the edge step's window."""
    mask_magnification: Magnification = 40
    """Of the images with masks, which are resampled to the tiles'."""
    patches: PositiveInt = 2048
    """How many patches SrCN trains on, however many images there are."""
    srcn_width: PositiveInt = 16
    ridge: PositiveFloat = 1.0


Reader = Callable[[Pair], tuple[Pixels, Flags]]

_PATCH_SIDE = 48
_SAMPLE = 64
_TISSUE = 0.05
"""Less haematoxylin than this is glass, which would draw the threshold down to the edge of the tissue."""


def make_segmenter(run: Run, options: Options) -> tuple[keras.Model, Run]:
    """Also gives the run for what is fitted after it: other masks get another folder."""
    tiles = sample(run.train.inputs, _SAMPLE)
    threshold = haematoxylin_threshold(tiles)
    if options.masks is None:
        run.notes.append(
            f"No nucleus masks were given, so SrCN was not trained: nuclei are where haematoxylin passes "
            f"{threshold:.2f}. To train it, set options.masks=FOLDER."
        )
        return threshold_segmenter(threshold), run

    folder, seed = Path(options.masks).expanduser(), run.recipe.seed
    train, validation, test = split_patients(find_pairs(folder), seed)
    # The run's tiles are normalised already, so they show their target.
    stain = None if run.recipe.stain == "none" else fit_target(run.recipe.stain, tiles)
    read = partial(read_pair, scale=options.magnification / options.mask_magnification, stain=stain)
    for pair in test:
        read(pair)  # A bad file should stop the run before the fit, not after it.
    patches = _patches(train, options.patches, read, seed)
    judged = _patches(validation, options.patches // 8 + 1, read, seed)
    if not patches[..., 3].any():
        raise InputError("bad_masks", f"The masks in {folder} mark no nuclei.")

    files = [(path.name, hash_file(path)) for pair in train + validation for path in (pair.image, pair.mask)]
    run = replace(run, folder=run.folder / f"masks-{short_hash(files)}")
    settings = run.recipe.members["srcn"]
    build = partial(build_srcn, options.srcn_width, edge_window(options.magnification))
    segmenter = srcn_segmenter(run.fit("srcn", settings, build, train=_examples(patches), validation=_examples(judged)))

    pooled, patients = dice(segmenter, test, read)
    rival, _ = dice(threshold_segmenter(haematoxylin_threshold(sample(patches, 4 * _SAMPLE)[..., :3])), test, read)
    run.notes.append(
        f"SrCN was trained on the masks of {len(train)} images. Its Dice is {pooled:.3f} on the {len(test)} images of "
        f"{len(patients)} held-out patient{'s' * (len(patients) > 1)} ({min(patients):.3f} to {max(patients):.3f} by "
        f"patient), where a haematoxylin threshold has {rival:.3f}."
    )
    return segmenter, replace(run, folder=run.folder_for("srcn", settings))


def haematoxylin_threshold(tiles: Pixels) -> float:
    """Otsu's: the amount that best parts the stained pixels in two."""
    amounts = ops.convert_to_numpy(Haematoxylin()(tiles.astype(np.float32)))
    counts, edges = np.histogram(amounts, 256, (_TISSUE, 3))
    sums = np.cumsum(counts * edges[1:])
    below = np.cumsum(counts, dtype=np.float64)
    between = np.square(sums[-1] * below - sums * below[-1]) / np.maximum(below * (below[-1] - below), 1)
    return float(edges[1:][between == between.max()].mean())


def dice(segmenter: keras.Model, pairs: list[Pair], read: Reader) -> tuple[float, list[float]]:
    """Over all pixels, and over each patient's. Where neither side marks a nucleus, they agree."""
    counts = defaultdict[str, np.ndarray](lambda: np.zeros(2))
    for pair in pairs:
        pixels, truth = read(pair)
        found = ops.convert_to_numpy(segmenter(pixels[None].astype(np.float32)))[0, ..., 0] > 0.5
        counts[pair.patient] += 2 * (found & truth).sum(), found.sum() + truth.sum()
    rows = [np.sum(list(counts.values()), axis=0), *counts.values()]
    pooled, *patients = (float(shared / marked) if marked else 1.0 for shared, marked in rows)
    return pooled, patients


def _patches(pairs: list[Pair], count: int, read: Reader, seed: int) -> Pixels:
    shares = np.bincount(np.arange(count) * len(pairs) // count, minlength=len(pairs))
    return cut_patches(map(read, pairs), shares.tolist(), _PATCH_SIDE, seed)


def _examples(patches: Pixels) -> Examples:
    return Examples(patches[..., :3], patches[..., 3].astype(np.intp))
