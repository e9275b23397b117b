"""The table of backbones."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import keras

from histovote_train.networks.backbones.applications import MOBILENET_V1, XCEPTION
from histovote_train.networks.backbones.densenet import densenet121
from histovote_train.networks.backbones.inception import inception_v3
from histovote_train.networks.backbones.mobilenet import mobilenet_v2, mobilenet_v4_small
from histovote_train.networks.backbones.resnet import resnet
from histovote_train.networks.backbones.vgg import vgg16
from histovote_train.networks.blocks import Stages, Tensor
from histovote_train.networks.timm_weights import TimmWeights


@dataclass(frozen=True)
class Backbone:
    stages: Callable[[Tensor], Stages]
    load: Callable[[keras.Model, str], None]
    """Fills the stages that are kept with `imagenet`'s weights, or with those of a file."""
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    deviation: tuple[float, ...] = (0.229, 0.224, 0.225)
    min_size: int = 32
    """Smaller tiles are enlarged to this."""


BACKBONES = {
    "densenet121": Backbone(densenet121, TimmWeights("timm/densenet121.tv_in1k")),
    "inceptionv3": Backbone(
        inception_v3, TimmWeights("timm/inception_v3.tv_in1k"), (0.5,) * 3, (0.5,) * 3, min_size=75
    ),
    "mobilenetv1": Backbone(MOBILENET_V1.stages, MOBILENET_V1.load, (0.5,) * 3, (0.5,) * 3),
    "mobilenetv2": Backbone(mobilenet_v2, TimmWeights("timm/mobilenetv2_100.ra_in1k")),
    "mobilenetv4": Backbone(mobilenet_v4_small, TimmWeights("timm/mobilenetv4_conv_small.e2400_r224_in1k")),
    # ResNet-18 without the second block of its last two stages, which hold over half of its weights.
    "resnet14": Backbone(partial(resnet, depths=(2, 2, 1, 1), bottleneck=False), TimmWeights("timm/resnet18.tv_in1k")),
    "resnet18": Backbone(partial(resnet, depths=(2, 2, 2, 2), bottleneck=False), TimmWeights("timm/resnet18.tv_in1k")),
    "resnet34": Backbone(partial(resnet, depths=(3, 4, 6, 3), bottleneck=False), TimmWeights("timm/resnet34.a1_in1k")),
    "resnet50": Backbone(partial(resnet, depths=(3, 4, 6, 3), bottleneck=True), TimmWeights("timm/resnet50.a1_in1k")),
    "vgg16": Backbone(vgg16, TimmWeights("timm/vgg16.tv_in1k")),
    "xception": Backbone(XCEPTION.stages, XCEPTION.load, (0.5,) * 3, (0.5,) * 3, min_size=71),
}
