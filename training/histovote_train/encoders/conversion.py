"""What the two kinds of source, ONNX and PyTorch, have in common: options, and the tiles that they are checked on."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from histovote.arrays import Floats, Pixels
from histovote.errors import InputError
from histovote.imaging.decode import read_image
from histovote.imaging.files import find_images
from histovote.imaging.resample import resize
from histovote.model.integrity import self_test_tiles
from histovote.registry.onnx_import.settings import Preprocessing

DEFAULT_SIZE = 224

Pooling = Literal["class", "mean", "class+mean"]
"""How a transformer's tokens become one embedding: the class token, the mean of the patch tokens, or both joined."""


@dataclass(frozen=True)
class EncoderOptions:
    """Each of these replaces what the source or its preset says."""

    preset: str | None = None
    preprocessing: Preprocessing | None = None
    pooling: Pooling | None = None
    input_size: int | None = None
    licence: str | None = None
    output: str | None = None
    """For an ONNX file with several outputs: the one that holds the embedding."""
    tiles: Path | None = None
    """A folder of the user's tiles, to check the encoder on."""
    trust_remote_code: bool = False


FLOAT32_GRAPH = "float32.onnx"
FLOAT32_WEIGHTS = "float32.weights"


@dataclass(frozen=True)
class Conversion:
    """What converting a source to float32 leaves for the checks."""

    source: str
    description: str
    licence: str | None
    tiles: Pixels
    """The self-test tiles, and then any real ones."""
    embeddings: Floats | None = None
    """What the source itself gave for them, unless the graph has been checked against it already."""


def count_prefix_tokens(tokens: int) -> int:
    """How many of a square image's tokens are not patches: the class token and the registers, which come first."""
    return tokens - math.isqrt(tokens) ** 2


MAX_TILES = 32


def tissue_tiles(size: int) -> Pixels:
    """Twelve tiles of real tissue: scikit-image's picture of colonic glands, at three scales.

    It is stained with haematoxylin and DAB. For half of the tiles the DAB is recoloured as eosin.
    """
    from skimage import color, data

    picture = data.immunohistochemistry()  # type: ignore[no-untyped-call]
    haematoxylin, _, dab = np.moveaxis(color.rgb2hed(picture), -1, 0)
    amounts = np.stack([1.5 * haematoxylin + 0.3 * dab, 0.6 * dab, 0 * dab], -1)
    recoloured = np.rint(255 * color.hed2rgb(amounts)).astype(np.uint8)
    crops = [(0, 0, 224), (288, 288, 224), (0, 256, 256), (256, 0, 256), (224, 64, 128), (64, 224, 128)]
    squares = [image[y : y + side, x : x + side] for image in (recoloured, picture) for y, x, side in crops]
    return np.stack([resize(np.ascontiguousarray(square), size, size) for square in squares])


def folder_tiles(folder: Path, size: int) -> Pixels:
    """Up to `MAX_TILES` of the images below a folder, from all through it."""
    paths = list(find_images(folder))
    if len(paths) < 2:
        raise InputError("no_images", f"--tiles needs a folder with two images or more, and {folder} has {len(paths)}.")
    tiles = []
    for path in paths[:: -(-len(paths) // MAX_TILES)]:
        try:
            tiles.append(resize(read_image(path).pixels, size, size))
        except InputError as error:
            raise InputError(error.code, f"Can't use {path}. {error.message}") from error
    return np.stack(tiles)


def check_tiles(size: int, folder: Path | None, *, with_tissue: bool) -> Pixels:
    """The self-test tiles, and then the real tiles that there are: the user's, scikit-image's, both or none."""
    parts = [self_test_tiles(size)]
    parts += [folder_tiles(folder, size)] if folder else []
    parts += [tissue_tiles(size)] if with_tissue else []
    return np.concatenate(parts)
