"""The backbones, and the table that names them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import keras
from keras import layers
from keras.applications import MobileNet, Xception

from histovote_train.networks.blocks import MOMENTUM, Stages, Tensor, batch_norm, conv, conv_norm, relu, stem_pool

# VGG-16's convolutions (Simonyan and Zisserman, 2014).


def vgg16(x: Tensor) -> Stages:
    position = 0
    for width, depth in [(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)]:
        for _ in range(depth):
            x = relu(conv(x, f"features.{position}", width, 3, bias=True))
            position += 2
        x = layers.MaxPooling2D(2)(x)
        position += 1
        yield x


# ResNet (He et al., "Deep Residual Learning for Image Recognition"), striding in the 3x3 convolution.


def resnet(x: Tensor, *, depths: tuple[int, ...], bottleneck: bool) -> Stages:
    x = stem_pool(relu(batch_norm(conv(x, "conv1", 64, 7, 2), "bn1")))
    for stage, depth in enumerate(depths):
        for index in range(depth):
            width, stride = 64 << stage, 2 if stage and not index else 1
            if bottleneck:
                steps = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            else:
                steps = [(width, 3, stride), (width, 3, 1)]
            x = _block(x, f"layer{stage + 1}.{index}", steps, stride)
        yield x


def _block(x: Tensor, name: str, steps: list[tuple[int, int, int]], stride: int) -> Tensor:
    shortcut = x
    for number, step in enumerate(steps, 1):
        x = batch_norm(conv(relu(x) if number > 1 else x, f"{name}.conv{number}", *step), f"{name}.bn{number}")
    if stride > 1 or shortcut.shape[-1] != x.shape[-1]:
        shortcut = batch_norm(conv(shortcut, f"{name}.downsample.0", x.shape[-1], 1, stride), f"{name}.downsample.1")
    return relu(layers.Add()([x, shortcut]))


# DenseNet-121 (Huang et al., "Densely Connected Convolutional Networks").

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


# MobileNetV2 (Sandler et al., 2018) and the small convolutional MobileNetV4 (Qin et al., 2024).

# Groups of blocks: output width, blocks, first stride.
_V2_GROUPS = [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
_V2_STAGE_ENDS = (1, 2, 4)

# Stages of blocks: depthwise kernel before the expansion, depthwise kernel after it (0 is none), expansion.
_V4_STAGES = [
    (96, [(5, 5, 3), (0, 3, 2), (0, 3, 2), (0, 3, 2), (0, 3, 2), (3, 0, 4)]),
    (128, [(3, 3, 6), (5, 5, 4), (0, 5, 4), (0, 5, 3), (0, 3, 4), (0, 3, 4)]),
]


def mobilenet_v2(x: Tensor) -> Stages:
    x = relu(batch_norm(conv(x, "conv_stem", 32, 3, 2), "bn1"), 6)
    x = relu(batch_norm(conv(x, "blocks.0.0.conv_dw", None, 3), "blocks.0.0.bn1"), 6)
    x = batch_norm(conv(x, "blocks.0.0.conv_pw", 16, 1), "blocks.0.0.bn2")
    for group, (width, depth, stride) in enumerate(_V2_GROUPS, 1):
        for index in range(depth):
            name = f"blocks.{group}.{index}"
            y = relu(batch_norm(conv(x, f"{name}.conv_pw", 6 * x.shape[-1], 1), f"{name}.bn1"), 6)
            y = relu(batch_norm(conv(y, f"{name}.conv_dw", None, 3, 1 if index else stride), f"{name}.bn2"), 6)
            y = batch_norm(conv(y, f"{name}.conv_pwl", width, 1), f"{name}.bn3")
            x = layers.Add()([x, y]) if index else y
        if group in _V2_STAGE_ENDS:
            yield x
    yield relu(batch_norm(conv(x, "conv_head", 1280, 1), "bn2"), 6)


def mobilenet_v4_small(x: Tensor) -> Stages:
    x = relu(batch_norm(conv(x, "conv_stem", 32, 3, 2), "bn1"))
    for group, widths in enumerate([(32, 32), (96, 64)]):
        for index, (width, kernel, stride) in enumerate(zip(widths, (3, 1), (2, 1), strict=True)):
            x = _plain_block(x, f"blocks.{group}.{index}", width, kernel, stride)
        yield x
    for group, (width, blocks) in enumerate(_V4_STAGES, 2):
        for index, (before, after, expansion) in enumerate(blocks):
            name = f"blocks.{group}.{index}"
            y = conv_norm(x, f"{name}.dw_start", None, before) if before else x
            y = relu(conv_norm(y, f"{name}.pw_exp", expansion * x.shape[-1], 1))
            y = relu(conv_norm(y, f"{name}.dw_mid", None, after, 1 if index else 2)) if after else y
            y = conv_norm(y, f"{name}.pw_proj", width, 1)
            x = layers.Add()([x, y]) if index else y
        yield x if group == 2 else _plain_block(x, "blocks.4.0", 960, 1, 1)


def _plain_block(x: Tensor, name: str, width: int, kernel: int, stride: int) -> Tensor:
    return relu(batch_norm(conv(x, f"{name}.conv", width, kernel, stride), f"{name}.bn1"))


# Inception-v3 (Szegedy et al., "Rethinking the Inception Architecture for Computer Vision").

Kernel = int | tuple[int, int]
_ROW7, _COLUMN7 = (1, 7), (7, 1)


def inception_v3(x: Tensor) -> Stages:
    x = _unit(x, "Conv2d_1a_3x3", 32, 3, 2, pad=False)
    x = _unit(_unit(x, "Conv2d_2a_3x3", 32, 3, pad=False), "Conv2d_2b_3x3", 64, 3)
    x = _unit(_unit(_shrink(x), "Conv2d_3b_1x1", 80, 1), "Conv2d_4a_3x3", 192, 3, pad=False)
    yield x

    x = _shrink(x)
    for name, pooled in [("Mixed_5b", 32), ("Mixed_5c", 64), ("Mixed_5d", 64)]:
        five = _chain(x, f"{name}.branch5x5", [(48, 1), (64, 5)])
        double = _chain(x, f"{name}.branch3x3dbl", [(64, 1), (96, 3), (96, 3)])
        x = _mix(x, name, 64, [five, double], pooled)
    yield x

    single = _unit(x, "Mixed_6a.branch3x3", 384, 3, 2, pad=False)
    double = _reducing_chain(x, "Mixed_6a.branch3x3dbl", [(64, 1), (96, 3)], 96)
    x = layers.Concatenate()([single, double, _shrink(x)])
    for name, width in [("Mixed_6b", 128), ("Mixed_6c", 160), ("Mixed_6d", 160), ("Mixed_6e", 192)]:
        single = _chain(x, f"{name}.branch7x7", [(width, 1), (width, _ROW7), (192, _COLUMN7)])
        double = _chain(
            x, f"{name}.branch7x7dbl", [(width, 1), (width, _COLUMN7), (width, _ROW7), (width, _COLUMN7), (192, _ROW7)]
        )
        x = _mix(x, name, 192, [single, double], 192)
    yield x

    three = _reducing_chain(x, "Mixed_7a.branch3x3", [(192, 1)], 320)
    seven = _reducing_chain(x, "Mixed_7a.branch7x7x3", [(192, 1), (192, _ROW7), (192, _COLUMN7)], 192)
    x = layers.Concatenate()([three, seven, _shrink(x)])
    for name in ["Mixed_7b", "Mixed_7c"]:
        single = _forked_chain(x, f"{name}.branch3x3", [(384, 1)])
        double = _forked_chain(x, f"{name}.branch3x3dbl", [(448, 1), (384, 3)])
        x = _mix(x, name, 320, [single, double], 192)
    yield x


def _unit(x: Tensor, name: str, filters: int, kernel: Kernel, stride: int = 1, *, pad: bool = True) -> Tensor:
    return relu(batch_norm(conv(x, f"{name}.conv", filters, kernel, stride, pad=pad), f"{name}.bn", epsilon=1e-3))


def _shrink(x: Tensor) -> Tensor:
    return layers.MaxPooling2D(3, strides=2)(x)


def _chain(x: Tensor, name: str, steps: list[tuple[int, Kernel]]) -> Tensor:
    for number, step in enumerate(steps, 1):
        x = _unit(x, f"{name}_{number}", *step)
    return x


def _reducing_chain(x: Tensor, name: str, steps: list[tuple[int, Kernel]], filters: int) -> Tensor:
    return _unit(_chain(x, name, steps), f"{name}_{len(steps) + 1}", filters, 3, 2, pad=False)


def _forked_chain(x: Tensor, name: str, steps: list[tuple[int, Kernel]]) -> Tensor:
    x, name = _chain(x, name, steps), f"{name}_{len(steps) + 1}"
    return layers.Concatenate()([_unit(x, f"{name}a", 384, (1, 3)), _unit(x, f"{name}b", 384, (3, 1))])


def _mix(x: Tensor, name: str, direct: int, branches: list[Tensor], pooled: int) -> Tensor:
    # The source counts the zero border in its averages; Keras's "same" padding would not.
    average = layers.AveragePooling2D(3, strides=1)(layers.ZeroPadding2D(1)(x))
    return layers.Concatenate()(
        [_unit(x, f"{name}.branch1x1", direct, 1), *branches, _unit(average, f"{name}.branch_pool", pooled, 1)]
    )


# MobileNet (Howard et al., 2017) and Xception (Chollet, 2017) are Keras's own.


def mobilenet_v1(x: Tensor) -> Stages:
    return _application(MobileNet, x, [f"conv_pw_{block}_relu" for block in (3, 5, 11, 13)])


def xception(x: Tensor) -> Stages:
    return _application(Xception, x, [*(f"block{block}_sepconv1_act" for block in (3, 4, 13)), "block14_sepconv2_act"])


def _application(build: Callable[..., keras.Model], x: Tensor, stage_ends: list[str]) -> Stages:
    network = build(include_top=False, weights=None, input_tensor=x)
    for layer in network.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = MOMENTUM
    return (network.get_layer(end).output for end in stage_ends)


@dataclass(frozen=True)
class Backbone:
    stages: Callable[[Tensor], Stages]
    source: str | Callable[..., keras.Model]
    """Where its ImageNet weights are from: a repository on the Hugging Face Hub, or one of `keras.applications`."""
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    deviation: tuple[float, ...] = (0.229, 0.224, 0.225)
    min_size: int = 32
    """Smaller tiles are enlarged to this."""


BACKBONES = {
    "densenet121": Backbone(densenet121, "timm/densenet121.tv_in1k"),
    "inceptionv3": Backbone(inception_v3, "timm/inception_v3.tv_in1k", (0.5,) * 3, (0.5,) * 3, min_size=75),
    "mobilenetv1": Backbone(mobilenet_v1, MobileNet, (0.5,) * 3, (0.5,) * 3),
    "mobilenetv2": Backbone(mobilenet_v2, "timm/mobilenetv2_100.ra_in1k"),
    "mobilenetv4": Backbone(mobilenet_v4_small, "timm/mobilenetv4_conv_small.e2400_r224_in1k"),
    # ResNet-18 without the second block of its last two stages, which hold over half of its weights.
    "resnet14": Backbone(partial(resnet, depths=(2, 2, 1, 1), bottleneck=False), "timm/resnet18.tv_in1k"),
    "resnet18": Backbone(partial(resnet, depths=(2, 2, 2, 2), bottleneck=False), "timm/resnet18.tv_in1k"),
    "resnet34": Backbone(partial(resnet, depths=(3, 4, 6, 3), bottleneck=False), "timm/resnet34.a1_in1k"),
    "resnet50": Backbone(partial(resnet, depths=(3, 4, 6, 3), bottleneck=True), "timm/resnet50.a1_in1k"),
    "vgg16": Backbone(vgg16, "timm/vgg16.tv_in1k"),
    "xception": Backbone(xception, Xception, (0.5,) * 3, (0.5,) * 3, min_size=71),
}
