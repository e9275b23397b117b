"""Time `histovote embed` beside a plain PyTorch loop, on tiles and on a slide. Needs the `encoders` extra.

    histovote encoders add facebook/dinov2-small --name dinov2
    python -m benchmarks.embed TILES SLIDE --encoder dinov2

Both sides read the same files and tiles with every core, and loading the network is left out of both. Only histovote's
time includes finding the slide's tissue and writing HDF5. The cosine is the lowest of any tile's to PyTorch's.
"""

import argparse
import importlib
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import openslide
from PIL import Image

import histovote
from histovote.api.embed import embed_tiles
from histovote.embedding.slides import embed_slides
from histovote.imaging.files import find_images
from histovote.registry.encoder import lowest_cosine
from histovote.registry.import_settings import PREPROCESSING
from histovote.runtime.threads import cpu_budget

BATCH = 16


def pytorch_loop(source):
    """A function from Pillow images to their class tokens, as a Transformers tutorial would write it."""
    importlib.import_module("histovote_train.encoders.pytorch")
    import torch
    from transformers import AutoModel

    torch.set_num_threads(cpu_budget())
    model = AutoModel.from_pretrained(source).eval()

    def embed(items, read):
        parts = []
        for start in range(0, len(items), BATCH):
            images = [read(item).convert("RGB") for item in items[start : start + BATCH]]
            tiles = np.stack([image.resize((224, 224), Image.Resampling.BICUBIC) for image in images])
            pixels = torch.tensor(PREPROCESSING["imagenet"].apply(tiles), dtype=torch.float32).permute(0, 3, 1, 2)
            with torch.inference_mode():
                parts.append(model(pixels).last_hidden_state[:, 0].numpy())
        return np.concatenate(parts)

    embed([0, 1], lambda _: Image.new("RGB", (224, 224)))
    return embed


def timed(function, *arguments, **named):
    started = time.perf_counter()
    return function(*arguments, **named), time.perf_counter() - started


def run_histovote(options, paths, precision, folder):
    """For tiles and for the slide: the HDF5 file and the seconds. The slide's run finds this encoder loaded."""
    with histovote.load_encoder(options.encoder, device="cpu", precision=precision) as embedder:
        embedder.embed(paths[:2])
        _, tile_seconds = timed(embed_tiles, embedder, paths, folder / "tiles.h5")
        named = {"encoder": options.encoder, "device": "cpu", "precision": precision}
        (slide,), slide_seconds = timed(embed_slides, options.slide, folder, **named)
    return {"tiles": (folder / "tiles.h5", tile_seconds), "slide": (slide.file, slide_seconds)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tiles", type=Path, help="a folder of tiles")
    parser.add_argument("slide", type=Path, help="a small slide that OpenSlide reads")
    parser.add_argument("--encoder", default="dinov2")
    parser.add_argument("--source", default="facebook/dinov2-small", help="what the encoder was added from")
    parser.add_argument("--count", type=int, default=128, help="how many of the tiles to use")
    options = parser.parse_args()
    found = find_images(options.tiles)
    paths = found[:: max(1, len(found) // options.count)][: options.count]

    with tempfile.TemporaryDirectory() as scratch, openslide.OpenSlide(options.slide) as slide:
        runs = {
            name: run_histovote(options, paths, precision, Path(scratch, name))
            for name, precision in (("default", None), ("exact", "float32"))
        }
        with h5py.File(runs["default"]["slide"][0]) as file:
            corners, side = file["coords"][:].tolist(), int(file["coords"].attrs["patch_size_level0"])
        embed = pytorch_loop(options.source)
        theirs = {
            "tiles": timed(embed, paths, Image.open),
            "slide": timed(embed, corners, lambda corner: slide.read_region(corner, 0, (side, side))),
        }
        print(f"| {cpu_budget()} cores | Tiles/s | Times PyTorch's | Lowest cosine |\n| --- | --- | --- | --- |")
        for case, (expected, their_seconds) in theirs.items():
            print(f"| {case} ({len(expected)}), PyTorch float32 | {len(expected) / their_seconds:.1f} | 1 | |")
            for name, run in runs.items():
                path, seconds = run[case]
                with h5py.File(path) as file:
                    cosine, used = lowest_cosine(file["features"][:], expected), file["features"].attrs["precision"]
                rate, ratio = len(expected) / seconds, their_seconds / seconds
                print(f"| {case}, `embed` {name} ({used}) | {rate:.1f} | {ratio:.1f} | {cosine:.5f} |")


if __name__ == "__main__":
    main()
