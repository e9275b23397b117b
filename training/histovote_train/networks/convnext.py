"""ConvNeXt-T (Liu et al., "A ConvNet for the 2020s")."""

from typing import Any

from keras import layers, ops

from histovote_train.networks.blocks import Stages, Tensor, conv, layer_name


class LayerScale(layers.Layer):  # type: ignore[misc]
    """Multiplies each channel by a learnt factor."""

    def build(self, input_shape: tuple[Any, ...]) -> None:
        self.gamma = self.add_weight(shape=input_shape[-1:], initializer="ones", name="gamma")

    def call(self, x: Tensor) -> Tensor:
        return x * ops.cast(self.gamma, x.dtype)


def convnext_tiny(x: Tensor) -> Stages:
    x = _norm(conv(x, "stem.0", 96, 4, 4, pad=False, bias=True), "stem.1")
    for stage, depth in enumerate((3, 3, 9, 3)):
        width = 96 << stage
        if stage:
            name = f"stages.{stage}.downsample"
            x = conv(_norm(x, f"{name}.0"), f"{name}.1", width, 2, 2, pad=False, bias=True)
        for index in range(depth):
            name = f"stages.{stage}.blocks.{index}"
            y = _norm(conv(x, f"{name}.conv_dw", None, 7, bias=True), f"{name}.norm")
            y = layers.Dense(4 * width, activation="gelu", name=layer_name(f"{name}.mlp.fc1"))(y)
            y = layers.Dense(width, name=layer_name(f"{name}.mlp.fc2"))(y)
            x = layers.Add()([x, LayerScale(name=layer_name(name))(y)])
        yield layers.LayerNormalization(center=False, scale=False)(x)


def _norm(x: Tensor, name: str) -> Tensor:
    return layers.LayerNormalization(epsilon=1e-6, name=layer_name(name))(x)
