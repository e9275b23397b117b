"""What the two kinds of source, ONNX and PyTorch, have in common: options, presets, and the tiles to check them on.

A wrong mean or pooling gives no error, only worse embeddings.
"""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from histovote.arrays import Floats, Pixels
from histovote.errors import InputError, UsageError
from histovote.imaging.decode import read_image
from histovote.imaging.files import find_images
from histovote.imaging.resample import resize
from histovote.model.integrity import TEST_TILES, self_test_tiles
from histovote.registry.import_settings import PREPROCESSING, Preprocessing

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
_GLASS = 243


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
    """The self-test tiles, and then the real tiles that there are: the user's, scikit-image's, both or none.

    Every second pair of real tiles is half glass, as at the edge of a section. int8 errs most there, unless it is
    calibrated on such tiles.
    """
    parts = [self_test_tiles(size)]
    parts += [folder_tiles(folder, size)] if folder else []
    parts += [tissue_tiles(size)] if with_tissue else []
    tiles = np.concatenate(parts)
    for number, tile in enumerate(tiles[TEST_TILES:]):
        if number // 2 % 2 == 0:
            np.rot90(tile, number // 4)[: size // 2] = _GLASS
    return tiles


@dataclass(frozen=True)
class Preset:
    repository: str
    """Its name on the Hugging Face Hub."""
    licence: str
    preprocessing: Preprocessing = PREPROCESSING["imagenet"]
    pooling: Pooling = "class"
    architecture: str | None = None
    """timm's name for it. None for a Transformers model."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """For `timm.create_model`. A layer is given by its name in `timm.layers`."""


_NO_DERIVATIVES = "CC-BY-NC-ND-4.0"
_OWKIN = "Owkin non-commercial licence"
_LUNIT = "Lunit non-commercial licence"

_BIOPTIMUS_PIXELS = Preprocessing(mean=(0.707223, 0.578729, 0.703617), std=(0.211883, 0.230117, 0.177517))
_LUNIT_PIXELS = Preprocessing(mean=(0.70322989, 0.53606487, 0.66096631), std=(0.21716536, 0.26081574, 0.20723464))

_LAYER_SCALE = {"init_values": 1e-5}
_SWIGLU = _LAYER_SCALE | {"mlp_layer": "SwiGLUPacked", "act_layer": "silu"}
_UNI2 = {"depth": 24, "num_heads": 24, "embed_dim": 1536, "mlp_ratio": 2.66667 * 2, "no_embed_class": True}

PRESETS = {
    "uni": Preset("MahmoodLab/UNI", _NO_DERIVATIVES, architecture="vit_large_patch16_224", arguments=_LAYER_SCALE),
    "uni2": Preset(
        "MahmoodLab/UNI2-h",
        _NO_DERIVATIVES,
        architecture="vit_giant_patch14_224",
        arguments=_SWIGLU | _UNI2 | {"reg_tokens": 8},
    ),
    "virchow2": Preset(
        "paige-ai/Virchow2",
        _NO_DERIVATIVES,
        pooling="class+mean",
        architecture="vit_huge_patch14_224",
        arguments=_SWIGLU | {"mlp_ratio": 5.3375, "reg_tokens": 4},
    ),
    "h-optimus-0": Preset(
        "bioptimus/H-optimus-0",
        "Apache-2.0",
        _BIOPTIMUS_PIXELS,
        architecture="vit_giant_patch14_reg4_dinov2",
        arguments=_LAYER_SCALE,
    ),
    "h0-mini": Preset(
        "bioptimus/H0-mini",
        _NO_DERIVATIVES,
        _BIOPTIMUS_PIXELS,
        architecture="vit_base_patch14_reg4_dinov2",
        arguments=_SWIGLU | {"mlp_ratio": 2.66667 * 2},
    ),
    "phikon": Preset("owkin/phikon", _OWKIN),
    "phikon-v2": Preset("owkin/phikon-v2", _OWKIN),
    "midnight": Preset("kaiko-ai/midnight", "MIT", PREPROCESSING["signed"], "class+mean"),
    "lunit-dino": Preset(
        "1aurent/vit_small_patch16_224.lunit_dino", _LUNIT, _LUNIT_PIXELS, architecture="vit_small_patch16_224"
    ),
    "lunit-dino-8": Preset(
        "1aurent/vit_small_patch8_224.lunit_dino", _LUNIT, _LUNIT_PIXELS, architecture="vit_small_patch8_224"
    ),
}


def get_preset(name: str) -> Preset:
    if name.lower() not in PRESETS:
        raise UsageError("bad_preset", f"There is no preset {name!r}. Presets: {', '.join(PRESETS)}.")
    return PRESETS[name.lower()]


def preset_for_repository(name: str) -> Preset | None:
    """The preset that has this name, or is for the model of this name on the hub."""
    return next((each for key, each in PRESETS.items() if name.lower() in (key, each.repository.lower())), None)


def preset_for_folder(folder: Path) -> Preset | None:
    """The preset of a downloaded model, whose folder is named as `git clone` or the hub's cache names it."""
    if cached := re.search(r"/models--([^/]+)/snapshots/[^/]+$", folder.as_posix()):
        return preset_for_repository(cached[1].replace("--", "/"))
    name = folder.name.lower()
    return next((each for key, each in PRESETS.items() if name in (key, each.repository.lower().split("/")[1])), None)
