"""Fills a network with pretrained weights: timm's, or those in a published member's float32 ONNX graph.

Exporting folds each batch normalisation into the convolution before it. `load_exported` leaves them folded, which is
right for frozen layers, and `unfold_batch_norms` makes the others fit to train.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from huggingface_hub import hf_hub_download
from keras import layers, ops
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from histovote.arrays import Floats
from histovote.errors import InputError, ModelError
from histovote.registry.graphs import external_tensors, read_graph
from histovote.runtime.graph_builder import GraphBuilder, stored_values
from histovote.runtime.graph_file import locate
from histovote_train.networks.blocks import Tensor, layer_name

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


def load_timm_weights(repository: str, trunk: keras.Model, weights: str) -> None:
    """From a file or, for `imagenet`, from that Hugging Face repository or its local cache."""
    try:
        path = Path(hf_hub_download(repository, WEIGHTS_FILE) if weights == "imagenet" else weights)
    except Exception as error:  # The hub's client raises its own, its HTTP library's and the system's errors.
        raise InputError(
            "weights_unavailable",
            f"Can't get the ImageNet weights of {repository} ({type(error).__name__}). On a closed network, fetch "
            f"https://huggingface.co/{repository}/resolve/main/{WEIGHTS_FILE} elsewhere and give its path with "
            "--set members.NAME.weights=FILE.",
        ) from error
    _copy_weights(trunk.layers, path.expanduser())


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


_CONVOLUTIONS = (layers.Conv2D, layers.DepthwiseConv2D)


def is_exported(weights: str) -> bool:
    return weights.endswith(".onnx")


def load_exported(network: keras.Model, path: Path) -> None:
    """Fills every convolution, and each dense layer that has a match. The network may have fewer stages."""
    stored = _read_layers(path)
    norms = {id(layer.input): layer for layer in network.layers if isinstance(layer, layers.BatchNormalization)}
    for layer in network.layers:
        if not isinstance(layer, (*_CONVOLUTIONS, layers.Dense)):
            continue
        depthwise = isinstance(layer, layers.DepthwiseConv2D)
        axes = (0, 1) if isinstance(layer, layers.Dense) else (2, 3, 0, 1) if depthwise else (2, 3, 1, 0)
        shape = tuple(layer.kernel.shape[axes.index(axis)] for axis in range(len(axes)))
        # Layers of one shape come in the same order in both, even where parallel branches do not.
        place = next((place for place, (kernel, _) in enumerate(stored) if kernel.shape == shape), None)
        if place is None and isinstance(layer, layers.Dense):
            continue
        norm = norms.pop(id(layer.output), None)
        if place is None or not (norm or layer.use_bias):
            raise _other_backbone(path, layer)
        kernel, bias = stored.pop(place)
        kernel = kernel.transpose(axes)
        if norm is None:
            layer.set_weights([kernel, bias])
            continue
        # Filters of length 1, so that one learning rate suits them all.
        lengths = np.sqrt(np.square(kernel).reshape(-1, len(bias)).sum(axis=0)) + 1e-6
        layer.set_weights([kernel / (lengths[:, None] if depthwise else lengths)])
        norm.set_weights([lengths, bias, np.zeros_like(bias), np.full_like(bias, 1 - norm.epsilon)])
    for norm in norms.values():
        raise _other_backbone(path, norm)


def unfold_batch_norms(network: keras.Model, tiles: Tensor) -> None:
    """Gives each trainable batch normalisation the statistics of these tiles, without changing what it computes."""
    norms = [layer for layer in network.layers if isinstance(layer, layers.BatchNormalization) and layer.trainable]
    if not norms:
        return
    moments = [[ops.mean(norm.input, axis=(0, 1, 2)), ops.var(norm.input, axis=(0, 1, 2))] for norm in norms]
    for norm, found in zip(norms, keras.Model(network.input, moments)(tiles), strict=True):
        mean, variance = map(ops.convert_to_numpy, found)
        gain, shift = norm.get_weights()[:2]
        norm.set_weights([gain * np.sqrt(variance + norm.epsilon), shift + gain * mean, mean, variance])


def _read_layers(path: Path) -> list[tuple[Floats, Floats]]:
    """The kernel and bias of each convolution and dense layer, in the order in which they run."""
    try:
        model = read_graph(path)
        graph = GraphBuilder.read(model)
        places = external_tensors(model)
        values = graph.constants | {each.name: stored_values(each, locate(path.parent, file)) for file, each in places}
    except (ModelError, OSError, ValueError) as error:
        raise InputError("wrong_weights", f"Can't read {path} as an ONNX file: {error}") from error
    casts = [node for node in graph.nodes if node.op_type == "Cast" and node.input[0] in values]
    values |= {node.output[0]: values[node.input[0]].astype(np.float32) for node in casts}
    weighted = [node.input[1:] for node in graph.nodes if node.op_type in ("Conv", "Gemm") and len(node.input) == 3]
    return [(values[kernel], values[bias]) for kernel, bias in weighted if kernel in values and bias in values]


def _other_backbone(path: Path, layer: keras.Layer) -> InputError:
    return InputError(
        "wrong_weights",
        f"{path.name} has no weights for the layer {layer.name}. A member can start from a published MobileNet, "
        "ResNet or VGG with the same backbone, and with as many stages or more.",
    )
