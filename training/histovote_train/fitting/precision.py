"""Mixed precision for the length of a fit, where the hardware makes it pay."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import keras

from histovote_train.networks.nuclei import Edges, Haematoxylin
from histovote_train.networks.scaling import ScalePixels

_ON_PIXELS = ScalePixels, Edges, Haematoxylin, keras.layers.Rescaling


@contextmanager
def mixed_precision(network: keras.Model) -> Iterator[None]:
    """Layers compute in bfloat16. Weights, the layers that take pixels and the logits stay float32."""
    inner = network.layers[1:-1] if _has_bfloat16_gpu() or _gains_on_cpu(network) else []
    chosen = [layer for layer in inner if not isinstance(layer, _ON_PIXELS)]
    for layer in chosen:
        layer.dtype_policy = "mixed_bfloat16"
    try:
        yield
    finally:
        for layer in chosen:
            layer.dtype_policy = "float32"


def _gains_on_cpu(network: keras.Model) -> bool:
    """With bfloat16 instructions, TensorFlow's plain convolutions are faster, and its depthwise ones slower."""
    kinds = {type(layer) for layer in network.layers}
    plain = keras.layers.Conv2D in kinds and not kinds & {keras.layers.DepthwiseConv2D, keras.layers.SeparableConv2D}
    cpu = Path("/proc/cpuinfo")
    return plain and keras.backend.backend() == "tensorflow" and cpu.exists() and "avx512_bf16" in cpu.read_text()


def _has_bfloat16_gpu() -> bool:
    """NVIDIA's cards have had bfloat16 since compute capability 8."""
    backend = keras.backend.backend()
    if backend == "jax":
        import jax

        return float(getattr(jax.devices()[0], "compute_capability", 0)) >= 8
    if backend == "torch":
        import torch

        return bool(torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0))
    import tensorflow as tf

    cards = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    return any(card.get("compute_capability", (0, 0)) >= (8, 0) for card in cards)
