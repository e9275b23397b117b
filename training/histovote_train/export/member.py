"""Exports one member: convert, check against Keras, derive the cheaper graphs, and keep those that pass the gate."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np

from histovote.arrays import Indices, Pixels, evenly
from histovote.errors import ModelError
from histovote.model.card import Graph, Member
from histovote.names import Precision
from histovote.runtime.cpu import CpuGraph, Outputs
from histovote.training.precision_gate import passes
from histovote_train.export.convert import convert, trace
from histovote_train.export.draft import Draft
from histovote_train.export.float16 import to_float16
from histovote_train.export.int8.quantise import Quantiser
from histovote_train.export.int8.steps import integer_steps
from histovote_train.export.precision_check import Classifier, precision_check
from histovote_train.export.storage import round_weights, write_graphs

log = logging.getLogger(__name__)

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

    `network` takes float32 tiles in 0..255 and gives logits. It has a layer named `features`, and may have a
    `feature_map` that `features` averages. `precisions` are tried besides float32. Raises ModelError if the
    graph doesn't match Keras.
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
    drafts: dict[Precision, Draft] = {"float32": compact}
    graphs: dict[Precision, Graph] = {"float32": Graph(file=f"{name}.float32.onnx")}
    judge = precision_check(_classifier(compact), held_out, labels)
    for precision, draft, emulation in _cheaper_graphs(compact, precisions, sample):
        if precision == "int8" and _depends_on_batch(draft, spaced):
            log.warning("%s is not served in int8: a tile's answer would depend on the tiles beside it", name)
            continue
        gate = judge(_classifier(emulation))
        if passes(gate):
            drafts[precision], graphs[precision] = draft, Graph(file=f"{name}.{precision}.onnx", gate=gate)
        else:
            log.warning(
                "%s is not served in %s: %.1f%% of labels agree on %d tiles and their turns; accuracy %+.2f points",
                *(name, precision, 100 * gate.agreement, gate.tiles, 100 * gate.accuracy_change),
            )
    folder.mkdir(parents=True, exist_ok=True)
    write_graphs({folder / graphs[key].file: draft for key, draft in drafts.items()}, folder / f"{name}.weights")
    return Member(name=name, graphs=graphs)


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


def _depends_on_batch(draft: Draft, tiles: Pixels) -> bool:
    """ONNX Runtime picks some float kernels by the batch size, and a last bit that differs can move an integer."""
    run = partial(CpuGraph(draft.model().SerializeToString()).session.run, ["features"])
    alone = np.concatenate([run({"tiles": tile[None]})[0] for tile in tiles])
    together = np.concatenate([run({"tiles": tiles[start : start + 4]})[0] for start in range(0, len(tiles), 4)])
    return bool(np.abs(alone - together).max() > 1e-5 * np.abs(together).max())


def _classifier(draft: Draft) -> Classifier:
    return lambda tiles: draft.run(tiles, ["probabilities"])["probabilities"]


def _cheaper_graphs(
    source: Draft, precisions: Sequence[Precision], sample: Pixels
) -> Iterator[tuple[Precision, Draft, Draft]]:
    """Each precision, its graph, and the graph that shows on a CPU what it answers."""
    if not (steps := integer_steps(source)):
        return
    if "int8" in precisions:
        # Square roots weigh a change in a small probability as well as in a large one (Hellinger's distance).
        roots = np.sqrt(_classifier(source)(sample))
        candidates = map(Quantiser(source, steps, sample).graph, RANGE_SHARES)
        best = min(candidates, key=lambda draft: float(np.square(np.sqrt(_classifier(draft)(sample)) - roots).sum()))
        yield "int8", best, best
    if "float16" in precisions:
        yield "float16", to_float16(source), to_float16(source, emulate=True)
