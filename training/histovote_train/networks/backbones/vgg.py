"""VGG-16's convolutions (Simonyan and Zisserman, 2014)."""

from keras import layers

from histovote_train.networks.blocks import Stages, Tensor, conv, relu


def vgg16(x: Tensor) -> Stages:
    position = 0
    for width, depth in [(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)]:
        for _ in range(depth):
            x = relu(conv(x, f"features.{position}", width, 3, bias=True))
            position += 2
        x = layers.MaxPooling2D(2)(x)
        position += 1
        yield x
