"""The table of backbones."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from histovote_train.networks.backbones.densenet import densenet121
from histovote_train.networks.backbones.inception import inception_v3
from histovote_train.networks.backbones.mobilenet import mobilenet_v2, mobilenet_v4_small
from histovote_train.networks.backbones.resnet import resnet
from histovote_train.networks.backbones.vgg import vgg16
from histovote_train.networks.blocks import Stages, Tensor


@dataclass(frozen=True)
class Backbone:
    stages: Callable[[Tensor], Stages]
    source: str
    """The Hugging Face repository of its ImageNet weights."""
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    deviation: tuple[float, ...] = (0.229, 0.224, 0.225)
    min_size: int = 32
    """Smaller tiles are enlarged to this."""


BACKBONES = {
    "densenet121": Backbone(densenet121, "timm/densenet121.tv_in1k"),
    "inceptionv3": Backbone(inception_v3, "timm/inception_v3.tv_in1k", (0.5,) * 3, (0.5,) * 3, min_size=75),
    "mobilenetv2": Backbone(mobilenet_v2, "timm/mobilenetv2_100.ra_in1k"),
    "mobilenetv4": Backbone(mobilenet_v4_small, "timm/mobilenetv4_conv_small.e2400_r224_in1k"),
    "resnet18": Backbone(partial(resnet, depths=(2, 2, 2, 2), bottleneck=False), "timm/resnet18.tv_in1k"),
    "resnet34": Backbone(partial(resnet, depths=(3, 4, 6, 3), bottleneck=False), "timm/resnet34.a1_in1k"),
    "resnet50": Backbone(partial(resnet, depths=(3, 4, 6, 3), bottleneck=True), "timm/resnet50.a1_in1k"),
    "vgg16": Backbone(vgg16, "timm/vgg16.tv_in1k"),
}
