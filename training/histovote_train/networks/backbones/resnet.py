"""ResNet (He et al., "Deep Residual Learning for Image Recognition"), striding in the 3x3 convolution."""

from keras import layers

from histovote_train.networks.blocks import Stages, Tensor, batch_norm, conv, relu, stem_pool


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
