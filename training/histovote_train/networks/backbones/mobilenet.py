"""MobileNetV2 (Sandler et al., 2018) and the small convolutional MobileNetV4 (Qin et al., 2024)."""

from keras import layers

from histovote_train.networks.blocks import Stages, Tensor, batch_norm, conv, conv_norm, relu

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
