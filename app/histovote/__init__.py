"""Classify H&E histopathology tiles with ensembles of CNNs.

import histovote
results = histovote.load("kather-crc").predict(["a.tif", pil_image, uint8_array])
trained = histovote.train("tiles/", name="lab")
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from histovote.errors import HistovoteError
from histovote.names import DEFAULT_ENCODER, DEFAULT_MODEL, DeviceChoice, Precision

if TYPE_CHECKING:
    from histovote.api.calibrate import calibrate
    from histovote.api.compare import compare
    from histovote.api.embed import embed
    from histovote.api.evaluate import evaluate
    from histovote.api.scan import scan
    from histovote.api.train import train
    from histovote.embedding.embedder import Embedder
    from histovote.model.model import Model

__all__ = ["HistovoteError", "calibrate", "compare", "embed", "evaluate", "load", "load_encoder", "scan", "train"]

# ONNX Runtime reads this once, when it is first imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def __getattr__(name: str) -> Any:
    """Each call in `api/` is imported when it is first used, so that the command line starts fast."""
    if name not in __all__:
        raise AttributeError(f"module 'histovote' has no attribute {name!r}")
    return getattr(importlib.import_module(f"histovote.api.{name}"), name)


def __dir__() -> list[str]:
    return __all__


def load(
    ref: str = DEFAULT_MODEL, registry: str | os.PathLike[str] | None = None, device: DeviceChoice = "auto"
) -> "Model | Any":
    """Load and check `name`, `name@3` or `name@alias`: a `Model`, or for a slide model a `SlideModel`.

    `registry` defaults to HISTOVOTE_REGISTRY, else the user's data folder. The bundled models are always found.
    """
    from histovote.registry import Registry

    version = Registry(registry).resolve(ref)
    return version.open_slide_model() if version.is_slide_model else version.open(device)


def load_encoder(
    name: str = DEFAULT_ENCODER,
    registry: str | os.PathLike[str] | None = None,
    device: DeviceChoice = "auto",
    precision: Precision | None = None,
) -> "Embedder":
    """Load and check an encoder, whose `embed` gives the embeddings of images. `registry` is as for `load`."""
    from histovote.embedding.embedder import Embedder
    from histovote.registry import Registry

    return Embedder(Registry(registry).encoders.get(name), device, precision)
