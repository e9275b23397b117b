"""Classify H&E histopathology tiles with ensembles of CNNs.

import histovote
model = histovote.load("kather-crc")
results = model.predict(["a.tif", pil_image, uint8_array])
"""

import os
from typing import TYPE_CHECKING

from histovote.errors import HistovoteError
from histovote.names import DEFAULT_ENCODER, DEFAULT_MODEL, DeviceChoice, Precision

if TYPE_CHECKING:
    from histovote.embedding.embedder import Embedder
    from histovote.model.model import Model

__all__ = ["HistovoteError", "load", "load_encoder"]

# ONNX Runtime reads this once, when it is first imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def load(
    ref: str = DEFAULT_MODEL, registry: str | os.PathLike[str] | None = None, device: DeviceChoice = "auto"
) -> "Model":
    """Load and check `name`, `name@3` or `name@alias`.

    `registry` defaults to HISTOVOTE_REGISTRY, else the user's data folder. The bundled models are always found.
    """
    from histovote.registry import Registry

    return Registry(registry).load(ref, device)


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
