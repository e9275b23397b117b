"""Find the class scores and features of imported classifiers, and publish them as the members of one version."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from histovote.arrays import Floats
from histovote.errors import HistovoteError, UsageError
from histovote.files import hash_file
from histovote.imaging.resample import check_mpp
from histovote.model.card import Card, Graph, Member
from histovote.model.integrity import seal, self_test_tiles
from histovote.registry.onnx_import.network import OnnxNetwork
from histovote.registry.onnx_import.settings import ImportSettings, ScoreKind
from histovote.registry.registry import Registry
from histovote.registry.version import Version
from histovote.runtime.graph_builder import GraphBuilder, attributes

_AFTER_LAST_LAYER = {"Add", "Cast", "Flatten", "Identity", "LogSoftmax", "Reshape", "Sigmoid", "Softmax", "Squeeze"}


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
    network = OnnxNetwork.read(path, target, settings.tile_size, settings.preprocessing)
    tiles = self_test_tiles(network.tile_size)
    inner = {value.name: _last_layer_input(network.graph, value.name) for value in network.graph.outputs}
    found = network.run(tiles, sorted({name for name in inner.values() if name and name not in inner}))
    rows = {name: values.reshape(len(tiles), -1) for name, values in found.items()}
    output = _pick_output({name: rows[name].shape[1] for name in inner if name in rows}, settings)
    wanted = {name: rows[name] for name in (output, inner[output]) if name in rows}
    graph, (scores, *features), looped = network.wrap(tiles, wanted)
    kind, (width, *widths) = _kind(rows[output], settings.scores), (values.shape[1] for values in wanted.values())
    graph.output("probabilities", _add_probabilities(graph, scores, width, kind), ["N", max(2, width)])
    if features:
        graph.output("features", features[0], ["N", *widths])
    graph.write(target)
    return {
        "sha256": hash_file(path),
        "tile_size": network.tile_size,
        "layout": "NCHW" if network.channels_first else "NHWC",
        "preprocessing": asdict(network.preprocessing),
        "output": output,
        "scores": kind,
        "batch": network.batch if looped else None,
    }


def _add_probabilities(graph: GraphBuilder, scores: str, width: int, kind: ScoreKind) -> str:
    """One score stands for the second of two classes."""
    add = graph.add
    if width == 1:
        second = add("Sigmoid", scores) if kind == "logits" else add("Clip", scores, 0.0, 1.0)
        return add("Concat", add("Sub", [1.0], second), second, axis=1)
    if kind == "logits":
        return add("Softmax", scores, axis=1)
    # A half-precision or quantised softmax sums to 1 only roughly.
    return add("Div", scores, add("MatMul", scores, np.ones((width, 1))))


def _pick_output(widths: dict[str, int], settings: ImportSettings) -> str:
    count = len(settings.classes)
    fitting = [name for name, width in widths.items() if width == count or (width, count) == (1, 2)]
    fitting = [name for name in fitting if settings.output in (None, name)]
    if len(fitting) > 1:
        raise UsageError("bad_output", f"Its outputs {fitting} could each be the class scores. Name one with --output.")
    if not fitting:
        which = f"no output {settings.output!r}" if settings.output else "no output"
        raise UsageError("bad_output", f"It has {which} for {count} classes. Numbers for each tile: {widths}.")
    return fitting[0]


def _kind(scores: Floats, asked: ScoreKind | None) -> ScoreKind:
    in_range = bool(((scores >= 0) & (scores <= 1.001)).all())
    single = scores.shape[1] == 1
    sum_to_one = in_range and not single and np.allclose(scores.sum(1), 1, atol=0.02)
    if asked == "probabilities" and not (sum_to_one or (single and in_range)):
        raise UsageError("bad_scores", "Its scores are not probabilities that sum to 1. Are they --scores logits?")
    if asked == "logits" and sum_to_one:
        raise UsageError("bad_scores", "Its scores sum to 1, so they are probabilities, not logits.")
    if asked is None and in_range and not sum_to_one:
        raise UsageError("bad_scores", "Its scores lie in 0..1. Say what they are: --scores logits|probabilities.")
    return asked or ("probabilities" if sum_to_one else "logits")


def _last_layer_input(graph: GraphBuilder, output: str) -> str | None:
    """What the last dense layer before an output reads: the features."""
    makers = {name: node for node in graph.nodes if node.op_type != "Constant" for name in node.output}
    node = makers.get(output)
    while node and node.op_type in _AFTER_LAST_LAYER:
        sources = [makers[name] for name in node.input[: 2 if node.op_type == "Add" else 1] if name in makers]
        node = sources[0] if len(sources) == 1 else None
    if node is None or node.op_type not in ("Gemm", "MatMul") or node.input[0] not in makers:
        return None
    return None if attributes(node).get("transA") else str(node.input[0])
