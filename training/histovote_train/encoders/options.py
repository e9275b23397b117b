"""The options of `encoders add`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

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
