"""timm and Transformers models as sources. Needs the `encoders` extra."""

import importlib
import sys

import torch

# PyPI's torchvision can't load its compiled operators beside a CPU build of PyTorch, and then fails to import, and
# timm and Transformers with it. Those operators are for object detection, so declaring them is enough.
try:
    importlib.import_module("torchvision")
except RuntimeError:
    for _name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{_name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    for _name in [name for name in sys.modules if name.startswith("torchvision.")]:
        del sys.modules[_name]
