"""Inception-v3 (Szegedy et al., "Rethinking the Inception Architecture for Computer Vision")."""

from keras import layers

from histovote_train.networks.blocks import Stages, Tensor, batch_norm, conv, relu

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
