"""Pathology foundation models, with what their publishers' instructions add to their configuration files.

A wrong mean or pooling gives no error, only worse embeddings.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from histovote.errors import UsageError
from histovote.registry.onnx_import.settings import PREPROCESSING, Preprocessing
from histovote_train.encoders.conversion import Pooling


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
