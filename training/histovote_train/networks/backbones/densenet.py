"""DenseNet-121 (Huang et al., "Densely Connected Convolutional Networks")."""

from keras import layers

from histovote_train.networks.blocks import Stages, Tensor, batch_norm, conv, relu, stem_pool

_DEPTHS = (6, 12, 24, 16)
_GROWTH = 32


def densenet121(x: Tensor) -> Stages:
    x = stem_pool(relu(batch_norm(conv(x, "features.conv0", 64, 7, 2), "features.norm0")))
    for stage, depth in enumerate(_DEPTHS, 1):
        for number in range(1, depth + 1):
            name = f"features.denseblock{stage}.denselayer{number}"
            y = conv(relu(batch_norm(x, f"{name}.norm1")), f"{name}.conv1", 4 * _GROWTH, 1)
            y = conv(relu(batch_norm(y, f"{name}.norm2")), f"{name}.conv2", _GROWTH, 3)
            x = layers.Concatenate()([x, y])
        if stage == len(_DEPTHS):
            yield relu(batch_norm(x, "features.norm5"))
        else:
            x = relu(batch_norm(x, f"features.transition{stage}.norm"))
            yield x
            x = layers.AveragePooling2D(2)(conv(x, f"features.transition{stage}.conv", x.shape[-1] // 2, 1))
