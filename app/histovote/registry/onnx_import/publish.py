"""Publish imported classifiers as the members of one version."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from histovote.arrays import Floats, Pixels
from histovote.errors import HistovoteError, ModelError, UsageError
from histovote.files import hash_file
from histovote.imaging.resample import check_mpp
from histovote.model.card import Card, Graph, Member
from histovote.model.fusion import softmax
from histovote.model.integrity import seal, self_test_tiles
from histovote.registry.onnx_import.network import load_network
from histovote.registry.onnx_import.outputs import ClassScores, find_scores
from histovote.registry.onnx_import.settings import ImportSettings
from histovote.registry.onnx_import.wrap import wrap
from histovote.registry.registry import Registry
from histovote.registry.version import Version, runtime_errors
from histovote.runtime.cpu import CpuGraph


def import_onnx(registry: Registry, paths: Sequence[Path], name: str, settings: ImportSettings) -> Version:
    """Wrap each file, prove that it still answers as it did, and publish them as one model."""
    stems = [path.stem for path in paths]
    names = stems if len(set(stems)) == len(stems) else [f"{stem}-{n}" for n, stem in enumerate(stems, 1)]
    mpp = None if settings.mpp is None else check_mpp(settings.mpp)

    def fill(draft: Path, number: int) -> None:
        members, notes = [], {}
        for place, (member, path) in enumerate(zip(names, paths, strict=True), 1):
            file = f"member{place}.onnx"
            try:
                notes[member] = _write_member(path, draft / file, settings)
            except HistovoteError as error:
                raise type(error)(error.code, f"Can't import {path}. {error.message}") from error
            members.append(Member(name=member, graphs={"float32": Graph(file=file)}, description="Imported from ONNX"))
        sizes = {member: note["tile_size"] for member, note in notes.items()}
        if len(set(sizes.values())) > 1:
            raise UsageError("bad_tile_size", f"A model's members must take tiles of one size, not {sizes}.")
        card = Card(
            name=name,
            version=number,
            classes=list(settings.classes),
            tile_size=sizes[names[0]],
            mpp=mpp,
            members=members,
            recipe={"imported": notes},
        )
        seal(draft, card)

    return registry.add(name, fill)


def _write_member(path: Path, target: Path, settings: ImportSettings) -> dict[str, Any]:
    """Write the wrapped graph, and return what the card should remember of it."""
    network = load_network(path, settings)
    tiles = self_test_tiles(network.tile_size)
    original = find_scores(network, tiles, settings)
    # A batch size is often fixed only in the declared shapes, and such a network is faster without the loop.
    # The loop also serves a network that claims any size, but fails on larger batches or mixes their tiles.
    for looped in (False, True):
        wrapped = wrap(network, original, looped=looped).SerializeToString()
        try:
            with runtime_errors("it"):
                _check_parity(wrapped, tiles, original)
            break
        except ModelError:
            if looped:
                raise
    target.write_bytes(wrapped)
    return {
        "sha256": hash_file(path),
        "tile_size": network.tile_size,
        "layout": "NCHW" if network.channels_first else "NHWC",
        "preprocessing": asdict(network.preprocessing),
        "output": original.output,
        "scores": original.kind,
        "batch": (network.batch or 1) if looped else None,
    }


def _check_parity(wrapped: bytes, tiles: Pixels, original: ClassScores) -> None:
    """Each tile must get the original's answer, alone or among others."""
    session = CpuGraph(wrapped).session  # The engine would cut these batches up as it saw fit.

    def run(batch: Pixels) -> Floats:
        return np.asarray(session.run(["probabilities"], {"tiles": batch})[0])

    found, expected = run(tiles), _probabilities(original)
    same = found.shape == expected.shape and np.allclose(found, expected, rtol=0.05, atol=1e-3)
    if not same or not all(
        np.allclose(run(tiles[chosen]), found[chosen], rtol=1e-3, atol=1e-5) for chosen in ([3, 0, 2], [1], [2, 2])
    ):
        raise ModelError(
            "bad_graph",
            "Its answer for a tile changes from run to run, or with the other tiles in the batch. "
            "Was it exported in training mode?",
        )


def _probabilities(original: ClassScores) -> Floats:
    scores = original.scores
    if scores.shape[1] == 1:
        scores = np.hstack([0 * scores if original.kind == "logits" else 1 - scores, scores])
    if original.kind == "logits":
        return softmax(scores)
    probabilities: Floats = scores / scores.sum(1, keepdims=True)
    return probabilities
