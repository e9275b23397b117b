"""Fills a network with pretrained weights: timm's, Keras's, or those in a published member's float32 ONNX graph.

Exporting folds each batch normalisation into the convolution before it. `load_exported` leaves them folded, which is
right for frozen layers, and `unfold_batch_norms` makes the others fit to train.
"""

from collections.abc import Callable, Iterable
from pathlib import Path

import keras
import numpy as np
from huggingface_hub import hf_hub_download, hf_hub_url
from keras import layers, ops
from safetensors import SafetensorError, safe_open

from histovote.arrays import Floats
from histovote.errors import InputError, ModelError, spelled_setting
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


def load_pretrained(source: str | Callable[..., keras.Model], trunk: keras.Model, weights: str) -> None:
    """Fills the stages that are kept from a file or, for `imagenet`, from a backbone's `source` or its local cache."""
    if weights != "imagenet":
        weights = str(Path(weights).expanduser())
    if isinstance(source, str):
        _copy_weights(trunk.layers, _download(source) if weights == "imagenet" else weights)
        return
    try:
        pretrained = source(include_top=False, weights=weights, input_shape=(224, 224, 3))
    except Exception as error:  # Keras reports a failed download as a bare Exception, with the file's address.
        if weights == "imagenet":
            raise _unavailable(str(error), "that file") from error
        raise InputError("wrong_weights", f"Can't read {weights} as Keras's weights for this backbone.") from error
    trunk.set_weights(pretrained.get_weights()[: len(trunk.weights)])


def _download(repository: str) -> str:
    try:
        return hf_hub_download(repository, WEIGHTS_FILE)
    except Exception as error:  # The hub's client raises its own, its HTTP library's and the system's errors.
        raise _unavailable(type(error).__name__, hf_hub_url(repository, WEIGHTS_FILE)) from error


def _unavailable(cause: str, address: str) -> InputError:
    message = f"Can't get the ImageNet weights ({cause}). On a closed network, fetch {address} elsewhere,"
    return InputError("weights_unavailable", f"{message} and add {spelled_setting('members.NAME.weights=FILE')}.")


def _copy_weights(targets: Iterable[layers.Layer], path: str) -> None:
    """Fills every variable of `targets` from a safetensors file with timm's names, or says which one it lacks."""
    try:
        with safe_open(path, framework="numpy") as checkpoint:
            keys = {layer_name(key): key for key in checkpoint.offset_keys()}
            for layer in targets:
                for variable in layer.weights:
                    key = keys.get(f"{layer.name}-{_SOURCE_NAMES[variable.name]}")
                    value = None if key is None else checkpoint.get_tensor(key)
                    if value is not None and value.ndim == 4:
                        value = value.transpose(_keras_order(layer))
                    if value is None or value.shape != tuple(variable.shape):
                        raise InputError(
                            "wrong_weights", f"{path} is for another backbone: nothing in it fits {variable.path}."
                        )
                    variable.assign(value.astype(np.float32))
    except (OSError, SafetensorError) as error:
        raise InputError("wrong_weights", f"Can't read {path} as a safetensors file: {error}") from error


def _keras_order(layer: layers.Layer) -> tuple[int, ...]:
    """The axes of the layer's kernel in PyTorch or ONNX, in the order that Keras has them."""
    if isinstance(layer, layers.Dense):
        return 0, 1
    return (2, 3, 0, 1) if isinstance(layer, layers.DepthwiseConv2D) else (2, 3, 1, 0)


def is_exported(weights: str) -> bool:
    return weights.endswith(".onnx")


def load_exported(network: keras.Model, path: Path) -> None:
    """Fills every convolution, and each dense layer that has a match. The network may have fewer stages."""
    stored = _read_layers(path)
    norms = {id(layer.input): layer for layer in network.layers if isinstance(layer, layers.BatchNormalization)}
    for layer in network.layers:
        if not isinstance(layer, (layers.Conv2D, layers.DepthwiseConv2D, layers.Dense)):
            continue
        axes = _keras_order(layer)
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
        layer.set_weights([kernel / lengths.reshape(-1, kernel.shape[-1])])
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
