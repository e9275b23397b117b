"""Mixed precision for the length of a fit, where the hardware makes it pay."""

from collections.abc import Iterator
from contextlib import contextmanager

import keras


@contextmanager
def mixed_precision(network: keras.Model) -> Iterator[None]:
    """On a GPU, Keras's own layers compute in bfloat16. Weights, our pixel layers and the logits stay float32."""
    inner = network.layers[1:-1] if _has_bfloat16_gpu() else []
    chosen = [layer for layer in inner if type(layer).__module__.startswith("keras.")]
    for layer in chosen:
        layer.dtype_policy = "mixed_bfloat16"
    try:
        yield
    finally:
        for layer in chosen:
            layer.dtype_policy = "float32"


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
