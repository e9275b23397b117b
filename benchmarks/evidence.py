"""What evidence maps cost beside a prediction, and how well they find the halves of a tile of two tissues.

python -m benchmarks.evidence TILES [--model REF] [--registry DIR]
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import labelled_tiles, processor, table
from histovote.arrays import Indices, Pixels
from histovote.imaging.preview import png_bytes
from histovote.model.model import Model
from histovote.names import DEFAULT_MODEL
from histovote.registry import Registry
from tests.serving import run_server

PAIRS = 200


def in_turns(works: list[Callable[[], object]], rounds: int) -> str:
    """The first one's median time, and the others' as multiples of it. They take turns, so they meet the same noise."""
    times = np.empty((rounds, len(works)))
    for turn, number in np.ndindex(times.shape):
        start = time.perf_counter()
        works[number]()
        times[turn, number] = time.perf_counter() - start
    first, *others = np.median(times, axis=0)
    return " | ".join([f"{1000 * first:,.1f} ms", *(f"{each / first:.2f}x" for each in others)])


def costs(model: Model, registry: Registry, tiles: Pixels) -> str:
    def predict(data: bytes) -> object:
        return model.predict(data)[0].model_dump_json()

    def numbers(data: bytes) -> object:
        return model.explain(data).record().model_dump_json()

    def overlay(data: bytes) -> object:
        return png_bytes(model.explain(data).overlay())

    rows = []
    with run_server(registry.root, "--device", "cpu", model=f"{model.card.name}@{model.card.version}") as server:

        def post(route: str, data: bytes) -> object:
            return server.client.post(f"/api/v1/{route}", content=data).raise_for_status()

        remote = [partial(post, route) for route in ("predict", "explain", "explain?format=png")]
        for across, rounds in ((1, 100), (10, 5)):
            mosaic = np.vstack([np.hstack(row) for row in np.resize(tiles, (across, across, *tiles.shape[1:]))])
            data = png_bytes(Image.fromarray(mosaic))
            for name, works in (("Python", [predict, numbers, overlay]), ("HTTP", remote)):
                timed = in_turns([partial(work, data) for work in works], rounds)
                rows.append([f"{len(mosaic):,} px, {name}", timed])
    return table(["Image", "`predict`", "`explain`, numbers", "`explain`, PNG"], rows)


def halves(model: Model, tiles: Pixels, labels: Indices) -> str:
    """Tiles of two classes, joined down the middle or across it."""
    pairs = [pair for pair in np.arange(len(tiles) // 2 * 2).reshape(-1, 2) if np.ptp(labels[pair])][:PAIRS]
    shares, leads = [], []
    for number, pair in enumerate(pairs):
        axis = number % 2
        tile = np.concatenate([np.array_split(tiles[each], 2, axis)[side] for side, each in enumerate(pair)], axis)
        first, second = (model.explain(tile, label=model.classes[label]).fused.mean(1 - axis) for label in labels[pair])
        for side, profile in enumerate((first, second)):
            shares.append(np.array_split(profile, 2)[side].sum() / (profile.sum() or 1))
        leads.append(second - first)
    lead = np.mean(leads, axis=0)
    border = np.interp(0, np.maximum.accumulate(lead), (np.arange(len(lead)) + 0.5) / len(lead))
    return (
        f"{len(pairs)} tiles of two halves: {np.mean(np.array(shares) > 0.5):.1%} of the fused maps have most of their "
        f"evidence in their own class's half (median {np.median(shares):.0%} of it). On average the evidence changes "
        f"sides {(border - 0.5) * model.card.tile_size:+.1f} px from the join."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tiles", type=Path, help="labelled tiles of the model's classes")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--registry", type=Path)
    options = parser.parse_args()
    registry = Registry(options.registry)
    with registry.load(options.model, "cpu") as model:
        tiles, labels, _ = labelled_tiles(options.tiles, model.card, 3 * PAIRS)
        print(f"{model.card.name}@{model.card.version}, {processor()}", halves(model, tiles, labels), sep="\n\n")
        print(f"\n{costs(model, registry, tiles)}")


if __name__ == "__main__":
    main()
