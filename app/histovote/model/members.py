"""A version's members: the networks, which need pixels and a device, and the heads on their outputs, which don't.

A correction's head reads every member's features and answer, and the tile's colour. Far from the labelled tiles it
gives all its weight to "unchanged", so the members' answers and calibration stand there. `heads/adaptation/` fits it.
"""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from histovote.arrays import Floats, Pixels
from histovote.imaging.resample import resize
from histovote.model.card import Card, Correction, Member
from histovote.model.fusion import floored_log
from histovote.model.legacy import voters
from histovote.names import Device, Precision
from histovote.runtime.cpu import USUAL, CpuGraph, Outputs
from histovote.runtime.engine import Engine, load_engine, shared_engine
from histovote.runtime.graph_file import GraphFile
from histovote.runtime.threads import parallel_map

FAST_PRECISION: dict[Device, Precision] = {"cpu": "int8", "cuda": "float16"}

Encoded = Mapping[str, NDArray[Any]]
"""All that needs a tile's pixels, with one row a tile. See `Model.encode`."""

COLOURS_KEY = "image.stain_colours"


def served_precisions(card: Card, device: Device) -> list[Precision]:
    """For each member, the device's fast precision if it passed its gate, else float32."""
    fast = FAST_PRECISION[device]
    return [fast if fast in member.graphs else "float32" for member in card.members]


class Heads:
    """The step from the networks' outputs to the members'. Heads are small, so they run on the CPU."""

    def __init__(self, folder: Path, card: Card, hashes: Mapping[str, str] | None = None) -> None:
        """`hashes` are as for `GraphFile`."""
        self._folder, self._card, self._hashes = folder, card, hashes
        self._graphs = {
            number: CpuGraph(GraphFile(folder, member.graphs["float32"].file, hashes))
            for number, member in enumerate(card.members)
            if member.encoder
        }
        self._corrections = [(each, CpuGraph(GraphFile(folder, each.file, hashes))) for each in card.corrections]

    def __reduce__(self) -> tuple[Any, ...]:
        return Heads, (self._folder, self._card, self._hashes)

    def inputs(self, member: int, maps: bool) -> list[str]:
        """What a head takes from its encoder. Only class maps need its optional input, the large feature map."""
        graph = self._graphs[member]
        return graph.inputs + (graph.optional_inputs if maps else [])

    def run(self, member: int, network: Outputs, outputs: Sequence[str]) -> Outputs:
        """Those of `outputs` that a member has. A whole network has no head, and gives them itself."""
        if graph := self._graphs.get(member):
            return graph.feed(network, outputs)
        return {name: network[name] for name in outputs if name in network}

    def correct(self, members: list[Outputs], colours: Floats) -> list[Outputs]:
        """Every member's outputs after the card's corrections."""
        members = [each | {"features": features_of(each)} for each in members]
        for correction, graph in self._corrections:
            before = np.stack([each["probabilities"] for each in members], axis=1)
            vector = head_input([each["features"] for each in members], before.mean(1), colours)
            shares = graph.feed({"tile": vector}, ["probabilities"])["probabilities"]
            after = corrected_members(self._card, correction, before, shares)
            for number, member in enumerate(members):
                if "class_maps" in member:
                    member["class_maps"] = corrected_maps(self._card, correction, member, shares)
                member["probabilities"] = after[:, number]
        return members

    @cached_property
    def keys(self) -> list[dict[str, str]]:
        """For each member, the key in `Encoded` of each output of its network that is kept."""
        return [
            {
                name: f"{self._network_name(member)}.{name}"
                for name in (self._graphs[number].inputs if member.encoder else ("probabilities", "features"))
            }
            for number, member in enumerate(self._card.members)
        ]

    @cached_property
    def map_keys(self) -> list[str]:
        """The key of each member's class maps. On an encoder they depend on the head too."""
        return [
            f"{_name_of(self._network_name(member), self._content(member.graphs['float32'].file))}.class_maps"
            for member in self._card.members
        ]

    def from_encoded(self, encoded: Encoded) -> list[Outputs]:
        """Each member's probabilities and features, and its class maps if those are there."""
        found = []
        for number, keys in enumerate(self.keys):
            network = {name: np.ascontiguousarray(encoded[key], np.float32) for name, key in keys.items()}
            found.append(self.run(number, network, ("probabilities", "features")))
            if (key := self.map_keys[number]) in encoded:
                found[-1]["class_maps"] = np.asarray(encoded[key], np.float32)
        return self.correct(found, encoded[COLOURS_KEY])

    def _network_name(self, member: Member) -> str:
        """The same on any device, so that a scan from a GPU serves a CPU."""
        files = [graph.encoder_file or graph.file for _, graph in sorted(member.graphs.items())]
        size = member.encoder and member.encoder.input_size
        return _name_of(*map(self._content, files), size, self._card.tile_size, self._card.stain)

    def _content(self, file: str) -> object:
        return GraphFile(self._folder, file, self._hashes).content_key() or self._folder / file


def _name_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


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
        self._count, self._corrected = len(card.members), bool(card.corrections)
        self._heads = Heads(folder, card, hashes)
        self._encoders: dict[int, tuple[Engine, int]] = {}
        """By member, each with its input size."""
        networks: dict[int, GraphFile] = {}
        for number, precision in enumerate(precisions or served_precisions(card, device)):
            encoder, graph = card.members[number].encoder, card.members[number].graphs[precision]
            file = GraphFile(folder, graph.encoder_file or graph.file, hashes)
            if encoder:
                self._encoders[number] = shared_engine(file, encoder.input_size, device), encoder.input_size
            else:
                networks[number] = file
        self._places = {number: place for place, number in enumerate(networks)}
        self._networks = load_engine(list(networks.values()), card.tile_size, device) if networks else None

    def run(
        self, tiles: Pixels, graphs: Sequence[int] | None = None, outputs: Sequence[str] = USUAL, correct: bool = True
    ) -> list[Outputs]:
        members = range(self._count) if graphs is None else graphs
        if not (correct and self._corrected):
            return self._run_members(tiles, members, outputs)
        own = self._run_members(tiles, range(self._count), sorted({"probabilities", "features", *outputs}))
        corrected = self._heads.correct(own, stain_colours(tiles))
        # A member that has no features of its own must not be seen to have any.
        return [{name: corrected[number][name] for name in outputs if name in own[number]} for number in members]

    def encode(self, tiles: Pixels, maps: bool) -> dict[str, Floats]:
        """The networks' outputs under their keys, and the tiles' colours."""
        outputs = ("probabilities", "features", "class_maps") if maps else ("probabilities", "features")
        encoded = {COLOURS_KEY: stain_colours(tiles)}
        for number, network in self._run_networks(tiles, range(self._count), outputs).items():
            for name, key in self._heads.keys[number].items():
                encoded[key] = network[name] if name in network else features_of(network)
            if maps:
                member = self._heads.run(number, network, ("probabilities", "class_maps"))
                encoded[self._heads.map_keys[number]] = class_maps_of(member)
        return encoded

    def warm(self) -> None:
        for engine in filter(None, [self._networks, *(engine for engine, _ in self._encoders.values())]):
            engine.warm()

    def _run_members(self, tiles: Pixels, members: Sequence[int], outputs: Sequence[str]) -> list[Outputs]:
        networks = self._run_networks(tiles, members, outputs)
        return [self._heads.run(number, networks[number], outputs) for number in members]

    def _run_networks(self, tiles: Pixels, members: Sequence[int], outputs: Sequence[str]) -> dict[int, Outputs]:
        """What each member's network must give for the member to give `outputs`. The slowest starts first."""
        heads = [number for number in reversed(members) if number in self._encoders]
        resized = {size: resize_tiles(tiles, size) for size in {self._encoders[number][1] for number in heads}}

        def run_encoder(number: int) -> Outputs:
            engine, size = self._encoders[number]
            return engine.run(resized[size], None, self._heads.inputs(number, "class_maps" in outputs))[0]

        found = dict(zip(heads, parallel_map(run_encoder, heads), strict=True))
        if self._networks and (whole := [number for number in members if number in self._places]):
            found |= zip(whole, self._networks.run(tiles, [self._places[n] for n in whole], outputs), strict=True)
        return found


def class_maps_of(member: Outputs) -> Floats:
    """A member's `[N,h,w,C]` class maps. Without any, it has one cell a tile: its log probabilities less their mean."""
    if "class_maps" in member:
        return member["class_maps"]
    logs = floored_log(member["probabilities"])[:, None, None]
    centred: Floats = logs - logs.mean(-1, keepdims=True)
    return centred


def resize_tiles(tiles: Pixels, size: int) -> Pixels:
    if tiles.shape[1] == size:
        return tiles
    return np.array([resize(tile, size, size) for tile in tiles], np.uint8).reshape(-1, size, size, 3)


COLOUR_WIDTH = 3
_DENSITIES = -np.log((np.arange(256, dtype=np.float32) + 1) / 256) + np.float32(1e-3)


def stain_colours(tiles: Pixels) -> Floats:
    """`[N,3]`: the stain's strength, and how much red and blue it absorbs, beside that. Part of card format 3.

    Dense pixels count most, so the glass in a tile hardly matters. The networks were trained to ignore all three.
    """
    step = max(1, tiles.shape[1] // 48)
    samples = tiles[:, ::step, ::step].transpose(0, 3, 1, 2)  # Channels first makes the sums several times as fast.
    densities = _DENSITIES.take(samples).reshape(len(tiles), 3, samples.shape[2] * samples.shape[3])
    weights = densities.sum(1, keepdims=True)
    red, green, blue = (np.vecdot(densities, weights) / weights.sum(2)).T
    strength = (red + green + blue) / 3
    hues = (np.stack([red, blue], axis=1) - strength[:, None]) / strength.clip(0.3)[:, None]  # Bare glass has no hue.
    return np.column_stack([0.22 * np.log(strength + 0.05), hues])


def features_of(member: Outputs) -> Floats:
    """Log probabilities stand in for features that a member lacks."""
    return member["features"] if "features" in member else floored_log(member["probabilities"])


def head_input(features: Sequence[Floats], probabilities: Floats, colours: Floats) -> Floats:
    """What a correction's head reads. `probabilities`, the mean of the members', are sharpened to name the answer."""
    answer = np.square(probabilities)
    return np.hstack([*features, answer / np.linalg.norm(answer, axis=1, keepdims=True), colours], dtype=np.float32)


def corrected_members(card: Card, correction: Correction, members: Floats, shares: Floats) -> Floats:
    """`[N,M,C]` probabilities, of which each label takes its share. `shares` is the head's answer."""
    taken = _by_class(card, correction, members.shape[2], shares)
    mixed: Floats = _widened(members, taken.shape[1], 0) * shares[:, -1, None, None] + taken[:, None]
    mixed[~voters(card, members)] = 1 / taken.shape[1]
    return mixed


def corrected_maps(card: Card, correction: Correction, member: Outputs, shares: Floats) -> Floats:
    """A member's `[N,h,w,C]` class maps, where the evidence for its answer passes to the labels that replace it.

    Other classes keep theirs, so fat at the edge of a tile of muscle is still fat.
    """
    taken = _by_class(card, correction, member["probabilities"].shape[1], shares)[:, None, None]
    answer = _widened(member["probabilities"], taken.shape[3], 0)[:, None, None]
    lowest = member["class_maps"].min(3, keepdims=True).clip(max=0)
    maps = _widened(member["class_maps"], taken.shape[3], lowest)
    gained = taken * np.maximum((maps * answer).sum(3, keepdims=True) - maps, 0)
    lost = (taken.sum(3, keepdims=True) - taken) * answer * (maps - lowest)
    moved: Floats = maps + gained - lost
    return moved


def _by_class(card: Card, correction: Correction, known: int, shares: Floats) -> Floats:
    taken = np.zeros((len(shares), known + correction.added), np.float32)
    taken[:, [card.classes.index(name) for name in correction.labels]] = shares[:, :-1]
    return taken


def _widened(values: Floats, classes: int, fill: Floats | float) -> Floats:
    added = np.broadcast_to(np.float32(fill), (*values.shape[:-1], classes - values.shape[-1]))
    return np.concatenate([values, added], axis=-1)
