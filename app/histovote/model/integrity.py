"""Proof that a version is what was published: file hashes, and a self-test of the graphs as they run here."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from histovote.arrays import Floats, Pixels
from histovote.errors import ModelError
from histovote.files import hash_file
from histovote.model.card import CARD_FILE, AnyCard, Card, Graph, Member, write_card
from histovote.model.members import Members, served_precisions
from histovote.names import Precision
from histovote.runtime.graph_file import changed_file, locate
from histovote.safe_paths import check_inside

TEST_TILES = 4

TOLERANCES: dict[Precision, float] = {"float32": 0.05, "float16": 0.1, "int8": 0.25}
"""How far a graph may stray, as `deviation` measures it. float32 leaves room for CUDA's TF32."""


def self_test_tiles(tile_size: int) -> Pixels:
    """The tiles behind every card's `expected`: nuclei on mottled pink, at four sizes and densities.

    They are part of card format 1. Only a hash and integers make them, so no library's release can change them.
    """
    tiles = np.empty((TEST_TILES, tile_size, tile_size, 3), np.uint8)
    for number, (cell, nuclei, fibres) in enumerate([(5, 150, 190), (9, 110, 140), (14, 60, 220), (24, 40, 60)]):
        dark = np.clip((nuclei - _field(f"nuclei {number}", tile_size, cell)) * 8, 0, 255)[..., None]
        pink = np.clip(fibres + (_field(f"fibres {number}", tile_size, cell * 2) - 128), 0, 255)[..., None]
        ground = (np.array([243, 241, 244]) * (255 - pink) + np.array([205, 115, 170]) * pink) // 255
        grain = _field(f"grain {number}", tile_size, 2)[..., None] // 16 - 8
        tiles[number] = (ground * (255 - dark) + np.array([75, 40, 120]) * dark) // 255 + grain
    return tiles


def _field(seed: str, size: int, cell: int) -> np.ndarray[tuple[int, ...], np.dtype[np.int64]]:
    """Smooth noise in 0..255: random knots `cell` pixels apart, joined by straight lines."""
    knots = size // cell + 2
    field = np.frombuffer(hashlib.shake_128(seed.encode()).digest(knots * knots), np.uint8).astype(np.int64)
    field = field.reshape(knots, knots)
    before, along = np.divmod(np.arange(size), cell)
    for _ in range(2):
        field = ((field[:, before] * (cell - along) + field[:, before + 1] * along) // cell).T
    return field


def seal(folder: Path, card: Card) -> Card:
    """Give the card each file's hash and each graph's self-test answers, and write it into `folder`."""
    files = {name: hash_file(folder / name) for name in _files_in(folder)}
    if missing := [name for name in card.run_files if name not in files]:
        raise ModelError("missing_file", f"The card names {missing[0]}, which is not in {folder}.")
    tiles, classes = self_test_tiles(card.tile_size), card.member_classes

    def answered(member: Member, precision: Precision) -> Graph:
        graph, alone = member.graphs[precision], card.model_copy(update={"members": [member], "corrections": []})
        probabilities = Members(folder, alone, "cpu", files, [precision]).run(tiles)[0].get("probabilities")
        if probabilities is None or not _are_probabilities(probabilities, classes):
            raise ModelError("bad_graph", f"{graph.file} does not give `probabilities` over {classes} classes.")
        return graph.model_copy(update={"expected": [[float(f"{p:.4g}") for p in row] for row in probabilities]})

    members = [
        member.model_copy(update={"graphs": {precision: answered(member, precision) for precision in member.graphs}})
        for member in card.members
    ]
    sealed = card.model_copy(update={"files": files, "members": members})
    write_card(folder, sealed)
    return sealed


def _files_in(folder: Path) -> list[str]:
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())
    try:
        return [check_inside(name) for name in names if name != CARD_FILE]
    except ValueError as error:
        raise ModelError("bad_path", f"{error}.") from error


def check_files(folder: Path, card: AnyCard, only: Sequence[str] | None = None) -> None:
    """Raise ModelError unless every file that the card lists, or `only` these, is in `folder`, unchanged."""
    if unlisted := [name for name in card.run_files if name not in card.files]:
        raise ModelError("bad_card", f"The card in {folder} has no hash for {unlisted[0]}.")
    for name in card.files if only is None else only:
        path = locate(folder, name)
        if not path.is_file():
            raise ModelError("missing_file", f"{path} is missing. The version may be half copied.")
        try:
            found = hash_file(path)
        except OSError as error:
            raise ModelError("missing_file", f"Can't read {path}: {error.strerror}.") from error
        if found != card.files[name]:
            raise changed_file(path)


def self_test(engine: Members, card: Card) -> None:
    """Raise ModelError unless each member, on this device and at the precision served, answers as it did."""
    outputs = engine.run(self_test_tiles(card.tile_size), outputs=["probabilities"], correct=False)
    for member, precision, output in zip(card.members, served_precisions(card, engine.device), outputs, strict=True):
        found, expected = output["probabilities"], np.array(member.graphs[precision].expected, np.float32)
        if (
            found.shape != expected.shape
            or not _are_probabilities(found, card.member_classes)
            or deviation(found, expected) > TOLERANCES[precision]
        ):
            raise ModelError(
                "self_test_failed",
                f"Member {member.name} of {card.name}@{card.version} fails its self-test in {precision} on "
                f"{engine.device}: it does not give the answers that it gave when it was published.",
            )


def deviation(found: Floats, expected: Floats) -> float:
    """The change in log probabilities, as a share of their spread over the classes.

    Logs, since two unrelated graphs may both give one class 0.999, and differ only in the small numbers.
    """
    found, expected = (np.log(np.maximum(values, 1e-5)) for values in (found, expected))
    spread = np.abs(expected - expected.mean(1, keepdims=True)).mean()
    return float(np.abs(found - expected).mean() / max(spread, 0.5))


def _are_probabilities(values: Floats, classes: int) -> bool:
    return values.shape == (TEST_TILES, classes) and bool(
        values.min() >= 0 and np.allclose(values.sum(1), 1, atol=0.02)
    )


@contextmanager
def open_archive(path: Path) -> Iterator[Mapping[str, NDArray[Any]]]:
    """A damaged file, or an array that is missing or wrongly named, is a ModelError."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            yield archive
    except (OSError, KeyError, ValueError, BadZipFile) as error:
        raise ModelError("corrupt_file", f"Can't read {path}: {error}.") from error
