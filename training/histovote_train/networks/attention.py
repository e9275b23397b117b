"""ECNet's ResNet: CBAM (Woo et al., arXiv:1807.06521), narrowed residual blocks, atrous pyramids and hypercolumns."""

from keras import layers, ops

from histovote_train.networks.blocks import Tensor, batch_norm, conv_norm, relu

MIN_SIZE = 16

_STEM, _WIDTHS = 16, (32, 64, 128)
_DILATIONS = (2, 3, 6, 8)
_ATTENTION_REDUCTION, _RESIDUAL_REDUCTION = 8, 4


def attention_resnet(x: Tensor) -> Tensor:
    """The hypercolumns: every stage's pyramid, brought to the first one's size and stacked."""
    x = layers.MaxPooling2D(2)(relu(conv_norm(x, "stem", _STEM, 3)))
    pyramids = []
    for stage, width in enumerate(_WIDTHS, 1):
        x = cbam(relu(conv_norm(x, f"stage{stage}.entry", width, 3)))
        x = layers.MaxPooling2D(2)(_residual(x, f"stage{stage}.residual"))
        pyramids.append(_pyramid(x, f"stage{stage}.pyramid"))
    first, *rest = pyramids
    return layers.Concatenate()([first, *(layers.Resizing(*first.shape[1:3])(each) for each in rest)])


def cbam(x: Tensor) -> Tensor:
    """Weighs the channels, and then the places."""
    squeeze = layers.Conv2D(x.shape[-1] // _ATTENTION_REDUCTION, 1, activation="relu")
    excite = layers.Conv2D(x.shape[-1], 1)
    pooled = layers.GlobalAveragePooling2D(keepdims=True)(x), layers.GlobalMaxPooling2D(keepdims=True)(x)
    x = x * ops.sigmoid(excite(squeeze(pooled[0])) + excite(squeeze(pooled[1])))
    planes = layers.Concatenate()([ops.mean(x, axis=-1, keepdims=True), ops.max(x, axis=-1, keepdims=True)])
    return x * layers.Conv2D(1, 7, padding="same", activation="sigmoid")(planes)


def _residual(x: Tensor, name: str) -> Tensor:
    y = relu(conv_norm(x, f"{name}.1", x.shape[-1] // _RESIDUAL_REDUCTION, 3))
    return relu(layers.Add()([x, conv_norm(y, f"{name}.2", x.shape[-1], 3)]))


def _pyramid(x: Tensor, name: str) -> Tensor:
    width = x.shape[-1]
    branches = [relu(conv_norm(x, f"{name}.point", width, 1))]
    for rate in _DILATIONS:
        y = layers.DepthwiseConv2D(3, padding="same", dilation_rate=rate, use_bias=False)(x)
        branches.append(relu(batch_norm(layers.Conv2D(width, 1, use_bias=False)(y), f"{name}.rate{rate}")))
    whole = relu(conv_norm(layers.GlobalAveragePooling2D(keepdims=True)(x), f"{name}.whole", width, 1))
    branches.append(layers.Resizing(*x.shape[1:3])(whole))
    return relu(conv_norm(layers.Concatenate()(branches), f"{name}.join", width, 1))
