"""A version's members, loaded on one device: whole networks, and heads on shared encoders."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from histovote.arrays import Pixels
from histovote.imaging.resample import resize
from histovote.model.card import Card
from histovote.names import Device, Precision
from histovote.runtime.cpu import CpuGraph, Outputs
from histovote.runtime.engine import Engine, load_engine, shared_engine
from histovote.runtime.graph_file import GraphFile
from histovote.runtime.threads import parallel_map

FAST_PRECISION: dict[Device, Precision] = {"cpu": "int8", "cuda": "float16"}


def served_precisions(card: Card, device: Device) -> list[Precision]:
    """For each member, the device's fast precision if it passed its gate, else float32."""
    fast = FAST_PRECISION[device]
    return [fast if fast in member.graphs else "float32" for member in card.members]


def served_files(folder: Path, card: Card, device: Device) -> list[Path]:
    precisions = served_precisions(card, device)
    return [folder / member.graphs[each].file for member, each in zip(card.members, precisions, strict=True)]


class Members:
    """An Engine with one graph for each member of the card. `hashes` are as for `GraphFile`."""

    def __init__(
        self,
        folder: Path,
        card: Card,
        device: Device,
        hashes: Mapping[str, str] | None = None,
        precisions: Sequence[Precision] | None = None,
    ) -> None:
        self.device = device
        self._count = len(card.members)
        self._encoders: dict[str, tuple[Engine, int]] = {}
        """By file, each with its input size."""
        self._heads: dict[int, tuple[str, CpuGraph]] = {}
        """By member, each after its encoder's file. Heads are small, so they run on the CPU."""
        networks: dict[int, GraphFile] = {}
        for number, precision in enumerate(precisions or served_precisions(card, device)):
            member = card.members[number]
            graph = member.graphs[precision]
            if member.encoder and (file := graph.encoder_file):
                if file not in self._encoders:
                    size = member.encoder.input_size
                    self._encoders[file] = shared_engine(GraphFile(folder, file, hashes), size, device), size
                self._heads[number] = file, CpuGraph(GraphFile(folder, graph.file, hashes))
            else:
                networks[number] = GraphFile(folder, graph.file, hashes)
        self._places = {number: place for place, number in enumerate(networks)}
        self._networks = load_engine(list(networks.values()), card.tile_size, device) if networks else None

    def run(
        self,
        tiles: Pixels,
        graphs: Sequence[int] | None = None,
        outputs: Sequence[str] = ("probabilities", "features"),
    ) -> list[Outputs]:
        members = range(self._count) if graphs is None else graphs
        found = self._run_heads(tiles, [number for number in members if number in self._heads], outputs)
        if self._networks and (whole := [number for number in members if number in self._places]):
            found |= zip(whole, self._networks.run(tiles, [self._places[n] for n in whole], outputs), strict=True)
        return [found[number] for number in members]

    def warm(self) -> None:
        for engine in filter(None, [self._networks, *(engine for engine, _ in self._encoders.values())]):
            engine.warm()

    def _run_heads(self, tiles: Pixels, members: Sequence[int], outputs: Sequence[str]) -> dict[int, Outputs]:
        if not members:
            return {}
        heads: dict[str, dict[int, CpuGraph]] = {}
        for number in members:
            file, head = self._heads[number]
            heads.setdefault(file, {})[number] = head
        # No tiles still have outputs of a known width.
        batch = tiles if len(tiles) else np.zeros((1, *tiles.shape[1:]), np.uint8)
        resized = {size: resize_tiles(batch, size) for size in {self._encoders[file][1] for file in heads}}

        def run_encoder(file: str) -> dict[int, Outputs]:
            engine, size = self._encoders[file]
            needed = {name for head in heads[file].values() for name in head.inputs}
            if "class_maps" in outputs:  # Only these need a head's optional input, the encoder's large feature map.
                needed.update(name for head in heads[file].values() for name in head.optional_inputs)
            encoded = engine.run(resized[size], None, sorted(needed))[0]
            return {number: head.feed(encoded, outputs) for number, head in heads[file].items()}

        return {
            number: {name: values[: len(tiles)] for name, values in answer.items()}
            for part in parallel_map(run_encoder, reversed(heads))
            for number, answer in part.items()
        }


def resize_tiles(tiles: Pixels, size: int) -> Pixels:
    return tiles if tiles.shape[1] == size else np.stack([resize(tile, size, size) for tile in tiles])
