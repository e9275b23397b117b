"""Exports one member: convert, check against Keras, derive the cheaper graphs, and keep those that pass the gate."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
from onnx import TensorProto

from histovote.arrays import Floats, Indices, Pixels, evenly
from histovote.errors import ModelError
from histovote.model.card import Gate, Graph, Member
from histovote.names import Precision
from histovote.recipes.precision_gate import compare_labels, passes
from histovote.runtime.cpu import Outputs
from histovote.runtime.graph_builder import LARGE, GraphBuilder, store_weights
from histovote_train.export.conversion import convert, trace
from histovote_train.export.int8 import Quantiser, integer_steps
from histovote_train.float16 import to_float16

log = logging.getLogger(__name__)

ENOUGH_LABELS = 4000
"""Among a few hundred labels, 0.3 points is one near tie, and chance would decide. Among these it is twelve."""

Classifier = Callable[[Pixels], Floats]


def precision_check(exact: Classifier, tiles: Pixels, labels: Indices) -> Callable[[Classifier], Gate]:
    """A function that compares a classifier with `exact` on these held-out tiles.

    If any label differs, the tiles are also compared turned and mirrored, which keeps their class, and all count.
    """

    def classify(classifier: Classifier, view: int) -> Indices:
        turned = np.rot90(tiles, view, axes=(1, 2))
        probabilities = classifier(turned[:, ::-1] if view >= 4 else turned)
        return np.where(np.isfinite(probabilities).all(axis=1), probabilities.argmax(axis=1), -1)

    expect = cache(lambda view: classify(exact, view))

    def measure(cheap: Classifier) -> Gate:
        first = classify(cheap, 0)
        views = 1 if np.array_equal(first, expect(0)) else min(8, -(-ENOUGH_LABELS // len(tiles)))
        found = np.stack([first, *(classify(cheap, view) for view in range(1, views))])
        expected = np.stack([expect(view) for view in range(views)])
        return compare_labels(found, expected, labels)

    return measure


PARITY_TILES = 32
PARITY_TOLERANCE = 1e-3
"""How far an output of the converted graph may be from Keras's, as a share of that output's largest value."""

ROUNDING_TOLERANCE = 0.02
"""How far a probability may then move when weights are stored as float16. Past it, they are stored as float32."""

RANGE_SHARES = (1.0, 0.95, 0.8)
"""The int8 ranges to try. A narrower one clips more, but has finer steps."""


def export_member(
    network: keras.Model,
    name: str,
    folder: Path,
    *,
    sample: Pixels,
    held_out: Pixels,
    labels: Indices,
    precisions: Sequence[Precision] = ("int8", "float16"),
) -> Member:
    """Write the member's graphs into `folder`. `sample` sets the int8 ranges, and `held_out` only judges them.

    `network` takes float32 tiles in 0..255 and gives logits. It has a layer named `features`, and a `feature_map` only
    if it ends in `add_head`. `precisions` are tried besides float32. Raises ModelError if the graph doesn't match
    Keras.
    """
    if not len(held_out):
        raise ModelError("export_failed", f"Member {name} can't be checked against Keras without validation tiles")
    traced = trace(network)
    exact = convert(traced, name)
    spaced = held_out[evenly(len(held_out), PARITY_TILES)]
    expected = _run_keras(traced, spaced)
    _check_parity(name, expected, exact.run(spaced))

    compact = round_weights(exact)
    if not np.abs(_classifier(compact)(spaced) - expected["probabilities"]).max() <= ROUNDING_TOLERANCE:
        compact = exact
    graphs: dict[Precision, GraphBuilder] = {"float32": compact}
    entries: dict[Precision, Graph] = {"float32": Graph(file=f"{name}.float32.onnx")}
    judge = precision_check(_classifier(compact), held_out, labels)
    for precision, graph, emulation in _cheaper_graphs(compact, precisions, sample):
        if precision == "int8" and _depends_on_batch(graph, spaced):
            log.warning("%s is not served in int8: a tile's answer would depend on the tiles beside it", name)
            continue
        gate = judge(_classifier(emulation))
        if passes(gate):
            graphs[precision], entries[precision] = graph, Graph(file=f"{name}.{precision}.onnx", gate=gate)
        else:
            log.warning(
                "%s is not served in %s: %.1f%% of labels agree on %d tiles and their turns; accuracy %+.2f points",
                *(name, precision, 100 * gate.agreement, gate.tiles, 100 * gate.accuracy_change),
            )
    folder.mkdir(parents=True, exist_ok=True)
    write_graphs({folder / entries[key].file: graph for key, graph in graphs.items()}, folder / f"{name}.weights")
    return Member(name=name, graphs=entries)


def _run_keras(traced: Any, tiles: Pixels) -> Outputs:
    parts = [traced(tiles[start : start + 16]) for start in range(0, len(tiles), 16)]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _check_parity(name: str, expected: Outputs, found: Outputs) -> None:
    # Class maps are left out: they jump where a hidden unit is within rounding of zero.
    for output in ("probabilities", "features"):
        gap = np.abs(found[output] - expected[output]).max()
        if not gap <= PARITY_TOLERANCE * np.abs(expected[output]).max():
            cause = f"differ by {gap:.2g}" if np.isfinite(gap) else "are not finite. Training may have diverged"
            raise ModelError("export_mismatch", f"Member {name} in ONNX doesn't match Keras: its {output} {cause}.")


def _depends_on_batch(graph: GraphBuilder, tiles: Pixels) -> bool:
    """ONNX Runtime picks some float kernels by the batch size, and a last bit that differs can move an integer."""
    run = partial(graph.load().session.run, ["features"])
    alone = np.concatenate([run({"tiles": tile[None]})[0] for tile in tiles])
    together = np.concatenate([run({"tiles": tiles[start : start + 4]})[0] for start in range(0, len(tiles), 4)])
    return bool(np.abs(alone - together).max() > 1e-5 * np.abs(together).max())


def _classifier(graph: GraphBuilder) -> Classifier:
    return lambda tiles: graph.run(tiles, ["probabilities"])["probabilities"]


def _cheaper_graphs(
    source: GraphBuilder, precisions: Sequence[Precision], sample: Pixels
) -> Iterator[tuple[Precision, GraphBuilder, GraphBuilder]]:
    """Each precision, its graph, and the graph that shows on a CPU what it answers."""
    if not (steps := integer_steps(source)):
        return
    if "int8" in precisions:
        # Square roots weigh a change in a small probability as well as in a large one (Hellinger's distance).
        roots = np.sqrt(_classifier(source)(sample))
        candidates = map(Quantiser(source, steps, sample).graph, RANGE_SHARES)
        best = min(candidates, key=lambda graph: float(np.square(np.sqrt(_classifier(graph)(sample)) - roots).sum()))
        yield "int8", best, best
    if "float16" in precisions:
        yield "float16", to_float16(source, ["Conv"]), to_float16(source, ["Conv"], emulate=True)


def round_weights(source: GraphBuilder) -> GraphBuilder:
    """With its kernels rounded to float16, which `write_graphs` stores in half the space."""
    with np.errstate(over="ignore"):
        rounded = {
            name: value.astype(np.float16).astype(np.float32)
            for name, value in source.constants.items()
            if value.dtype == np.float32 and value.size >= LARGE and value.ndim > 1
        }
    return replace(source, constants=source.constants | rounded)


def write_graphs(graphs: dict[Path, GraphBuilder], weights_path: Path) -> None:
    """Write each graph to its path, with one file of weights beside them all. No value changes."""
    compact = [source.copy(nodes=False) for source in graphs.values()]
    for graph, source in zip(compact, graphs.values(), strict=True):
        for name, value in source.constants.items():
            with np.errstate(over="ignore"):
                fits = value.size >= LARGE and value.dtype == np.float32 and (value.astype(np.float16) == value).all()
            if fits:
                graph.add("Cast", graph.constants.pop(name).astype(np.float16), named=name, to=TensorProto.FLOAT)
        graph.nodes += source.nodes
    weights_path.unlink(missing_ok=True)
    for path, graph in zip(graphs, store_weights(compact, weights_path), strict=True):
        graph.write(path)
