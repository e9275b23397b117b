"""Checks each backbone's port against timm's own features. Needs PyTorch and timm beside the `train` extra.

    python -m benchmarks.ports [--record FILE]

`--record` keeps a few of timm's features, which the tests compare with where there is no PyTorch.
"""

import argparse
import json
from pathlib import Path

import keras
import numpy as np

from histovote.arrays import Floats
from histovote_train.config import MemberSettings
from histovote_train.networks.backbones import BACKBONES
from histovote_train.networks.classifier import add_backbone

PORTS = {name: each.source for name, each in BACKBONES.items() if isinstance(each.source, str)}
del PORTS["resnet14"]  # It is a part of ResNet-18, which timm does not run.
RECORDED = 12


def probe(side: int = 150) -> Floats:
    """One image with both smooth colour and noise. Its side is one that halves unevenly, which tests the padding."""
    waves = np.sin(np.add.outer(np.add.outer(np.arange(side) / 5, np.arange(side) / 11), np.arange(3)))
    noise = np.random.RandomState(0).uniform(-50, 50, waves.shape)
    return (128 + 70 * waves + noise)[None].astype(np.float32)


def our_map(name: str, pixels: Floats) -> Floats:
    tiles = keras.Input(pixels.shape[1:])
    feature_map = keras.Model(tiles, add_backbone(tiles, MemberSettings(backbone=name)))(pixels)
    return np.asarray(keras.ops.convert_to_numpy(feature_map))


def digest(feature_map: Floats) -> list[float]:
    """Sums over runs of the map, so that every value counts."""
    return [float(run.mean()) for run in np.array_split(np.abs(feature_map).ravel(), RECORDED)]


def _source_map(name: str, pixels: Floats) -> Floats:
    import timm
    import torch

    model = timm.create_model(PORTS[name].removeprefix("timm/"), pretrained=True).eval()
    scaled = (pixels / 255 - model.pretrained_cfg["mean"]) / model.pretrained_cfg["std"]
    with torch.no_grad():
        feature_map = model.forward_features(torch.from_numpy(scaled).float().permute(0, 3, 1, 2))
    return np.asarray(feature_map.permute(0, 2, 3, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", type=Path)
    parser.add_argument("names", nargs="*", default=list(PORTS))
    options = parser.parse_args()
    recorded = {}
    for name in options.names:
        ours, theirs = our_map(name, probe()), _source_map(name, probe())
        print(f"{name:14} relative error {np.linalg.norm(ours - theirs) / np.linalg.norm(theirs):.1e}", flush=True)
        recorded[name] = [round(value, 6) for value in digest(theirs)]
    if options.record:
        options.record.write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    main()
