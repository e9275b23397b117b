"""Downloads a backbone's weights as timm publishes them, and copies them into its Keras layers."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
from huggingface_hub import hf_hub_download
from keras import layers
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from histovote.errors import InputError
from histovote_train.networks.blocks import layer_name

WEIGHTS_FILE = "model.safetensors"

# A Keras variable's name, and PyTorch's.
_SOURCE_NAMES = {
    "kernel": "weight",
    "bias": "bias",
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


@dataclass(frozen=True)
class TimmWeights:
    repository: str
    """The Hugging Face repository of a backbone's ImageNet weights."""

    def __call__(self, trunk: keras.Model, weights: str) -> None:
        path = _download(self.repository) if weights == "imagenet" else Path(weights).expanduser()
        _copy_weights(trunk.layers, path)


def _download(source: str) -> Path:
    """The weights of a Hugging Face repository, from the local cache when they are there."""
    try:
        return Path(hf_hub_download(source, WEIGHTS_FILE))
    except Exception as error:  # The hub's client raises its own, its HTTP library's and the system's errors.
        raise InputError(
            "weights_unavailable",
            f"Can't get the ImageNet weights of {source} ({type(error).__name__}). On a closed network, fetch "
            f"https://huggingface.co/{source}/resolve/main/{WEIGHTS_FILE} elsewhere and give its path with "
            "--set members.NAME.weights=FILE.",
        ) from error


def _copy_weights(targets: Iterable[layers.Layer], path: Path) -> None:
    """Fills every variable of `targets` from a safetensors file with timm's names, or says which one it lacks."""
    try:
        with safe_open(path, framework="numpy") as checkpoint:
            keys = {layer_name(key): key for key in checkpoint.offset_keys()}
            for layer in targets:
                for variable in layer.weights:
                    key = keys.get(f"{layer.name}-{_SOURCE_NAMES[variable.name]}")
                    value = None if key is None else _in_keras_order(checkpoint.get_tensor(key), layer)
                    if value is None or value.shape != tuple(variable.shape):
                        raise InputError(
                            "wrong_weights", f"{path} is for another backbone: nothing in it fits {variable.path}."
                        )
                    variable.assign(value.astype(np.float32))
    except (OSError, SafetensorError) as error:
        raise InputError("wrong_weights", f"Can't read {path} as a safetensors file: {error}") from error


def _in_keras_order(value: NDArray[Any], layer: layers.Layer) -> NDArray[Any]:
    if value.ndim < 4:
        return value
    return value.transpose(2, 3, 0, 1) if isinstance(layer, layers.DepthwiseConv2D) else value.transpose(2, 3, 1, 0)
