"""WSInfer as a peer, offline. It runs in WSInfer's own environment, and `benchmarks.slides` calls it.

python wsinfer_peer.py prepare STEM TILE_SIZE MPP CLASS...    writes STEM.pt and STEM.json
python wsinfer_peer.py run ...                                WSInfer's own command
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace


def prepare(stem: str, tile_size: str, mpp: str, *classes: str) -> None:
    """A ResNet-18 with random weights, which take as long as trained ones."""
    import torch
    import torchvision

    torch.jit.script(torchvision.models.resnet18(num_classes=len(classes)).eval()).save(f"{stem}.pt")
    config = {
        "spec_version": "1.0",
        "architecture": "resnet18",
        "num_classes": len(classes),
        "class_names": classes,
        "patch_size_pixels": int(tile_size),
        "spacing_um_px": float(mpp),
        "transform": [{"name": "Resize", "arguments": {"size": int(tile_size)}}, {"name": "ToTensor"}],
    }
    Path(f"{stem}.json").write_text(json.dumps(config))


def run() -> None:
    import wsinfer_zoo.client

    # Importing its command downloads the list of its models, of which none is used here.
    wsinfer_zoo.client.load_registry = lambda *_, **__: SimpleNamespace(models={})
    from wsinfer.cli.cli import cli

    cli()


if __name__ == "__main__":
    # This folder's modules would hide others of the same name.
    sys.path.pop(0)
    prepare(*sys.argv[2:]) if sys.argv[1] == "prepare" else run()
