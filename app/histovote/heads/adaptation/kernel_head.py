"""A kernel head: logistic regression with a Gaussian kernel on a member's `features`, added to its logits.

It is learnt from a few tiles, and falls to zero with the distance from them. Tissue that is unlike them keeps
the member's answer, and so does tissue that is nearer to the exemplars of a class that they lack.
"""

from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from histovote.arrays import Floats, Indices, evenly
from histovote.data.tile_store import DiskArray, in_batches
from histovote.heads.folds import Folds
from histovote.heads.logistic import fit_logistic, whitening
from histovote.model.fusion import FLOOR, floored_log, softmax

_ANCHORS = 384
_PENALTY = 0.02
_SHARPNESS = 1
"""The kernel of two of the tiles, at their usual distance, is exp(-this)."""

_FAR = 4
"""The kernel is zero at this distance. Much further out, rounding would outweigh the distance between two anchors."""

_EXEMPLAR_DOUBT = 0.1
"""The share of a member's probability that is taken to be spread over all classes, on an exemplar."""

_EXEMPLAR_WEIGHT = 0.25
"""Beside 1 for a new tile, so that a few new tiles prevail where the two can't be told apart."""

_NEW_CLASS = np.float32(np.log(1e-4))
"""A new class's logit, far from its tiles."""


@dataclass(frozen=True, eq=False)
class Prior:
    """The logits before any correction: a member's log probabilities times `widening`, plus `offset`."""

    widening: Floats
    offset: Floats

    @classmethod
    def of(cls, known: int, classes: int, abstains: bool) -> "Prior":
        """A member that abstains gives a new class its mean logit, so that equal probabilities stay equal."""
        widening, offset = np.eye(known, classes, dtype=np.float32), np.zeros(classes, np.float32)
        widening[:, known:], offset[known:] = (1 / known, 0) if abstains else (0, _NEW_CLASS)
        return cls(widening, offset)


@dataclass(frozen=True, eq=False)
class KernelHead:
    centre: Floats
    scale: Floats
    anchors: Floats
    """`[A,F]`: centred and scaled features of the tiles."""
    weights: Floats
    """`[A,C]`"""
    prior: Prior

    def append_to(self, model: onnx.ModelProto, step: int) -> None:
        """Make `model` give the adapted probabilities. Class maps don't change, and a new class's is flat."""
        graph, prefix, classes = model.graph, _prefix(step), self.weights.shape[1]
        outputs = {output.name: output for output in graph.output}
        renamed = {"probabilities": f"{prefix}before", "class_maps": f"{prefix}maps"}
        for node in graph.node:
            for names in (node.input, node.output):
                names[:] = [renamed.get(name, name) for name in names]

        def add(operator: str, *inputs: str | np.ndarray | np.generic, **settings: int) -> str:
            name, names = f"{prefix}{len(graph.node)}", []
            for place, value in enumerate(inputs):
                names.append(value if isinstance(value, str) else f"{name}.{place}")
                if not isinstance(value, str):
                    graph.initializer.append(numpy_helper.from_array(np.array(value, order="C"), names[-1]))
            graph.node.append(helper.make_node(operator, names, [name], name, **settings))  # type: ignore[arg-type]
            return name

        logs = add("Log", add("Max", f"{prefix}before", FLOOR))
        x = add("Mul", add("Sub", "features" if "features" in outputs else logs, self.centre), self.scale)
        products = add("MatMul", x, add("Cast", 2 * self.anchors.T.astype(np.float16), to=TensorProto.FLOAT))
        length = add("MatMul", add("Mul", x, x), np.ones((len(self.centre), 1), np.float32))
        kernel = add("Exp", add("Sub", add("Sub", products, length), np.square(self.anchors).sum(1)))
        prior = add("Add", add("MatMul", logs, self.prior.widening), self.prior.offset)
        add("Softmax", add("Add", prior, add("MatMul", kernel, self.weights)))
        graph.node[-1].output[0] = "probabilities"
        if "class_maps" in outputs:
            add("MatMul", f"{prefix}maps", np.eye(*self.prior.widening.shape, dtype=np.float32))
            graph.node[-1].output[0], graph.node[-1].name = "class_maps", f"maps{step}"

        del graph.value_info[:]
        for name in renamed.keys() & outputs.keys():
            for last in outputs[name].type.tensor_type.shape.dim[-1:]:
                last.dim_value = classes


def fit_kernel_head(
    features: DiskArray,
    before: Floats,
    labels: Indices,
    folds: Folds,
    prior: Prior,
    exemplars: tuple[Floats, Indices] | None,
    scratch: Path,
) -> tuple[KernelHead, Floats]:
    """The head that is fitted on all tiles, and each tile's out-of-fold probabilities.

    `features` and `before`, the member's probabilities, hold each tile's views one after another. `exemplars` are
    features and their labels. Every fold learns from them too.
    """
    views, sample = len(features) // len(labels), features[evenly(len(features), _ANCHORS)]
    kept, kept_labels = exemplars or (sample[:0], labels[:0])
    centre, variance = sample.mean(0), sample.var(0)
    scale = 1 / np.sqrt(variance + 0.3 * variance.mean() + 1e-8)
    scale *= np.sqrt(_SHARPNESS / max(2 * float((variance * scale**2).sum()), 1))
    anchors = ((np.vstack([sample, kept]) - centre) * scale).clip(-_FAR, _FAR).astype(np.float16).astype(np.float32)

    def kernel(x: Floats) -> Floats:
        distances = np.square(x).sum(1, keepdims=True) + np.square(anchors).sum(1) - 2 * x @ anchors.T
        return np.asarray(np.exp(-distances))

    basis, known = whitening(kernel(anchors), len(anchors)), before.shape[1]
    rows = (kernel((batch - centre) * scale) @ basis for batch in chain(in_batches(features), [kept]))
    inputs = DiskArray.write(scratch, rows)
    assumed = np.eye(known, dtype=np.float32)[kept_labels] * (1 - _EXEMPLAR_DOUBT) + _EXEMPLAR_DOUBT / known
    logits = floored_log(np.vstack([before, assumed])) @ prior.widening + prior.offset
    weights = folds.training_weights(labels).repeat(views, axis=0) / np.float32(views)
    weights = np.pad(weights, ((0, len(kept)), (0, 0)), constant_values=_EXEMPLAR_WEIGHT)
    targets = np.concatenate([labels.repeat(views), kept_labels])
    coefficients = fit_logistic(inputs, targets, weights, len(prior.offset), _PENALTY, logits)
    plain = slice(0, len(features), views)
    changes = np.concatenate([np.tensordot(x, coefficients, 1) for x in in_batches(inputs.view(plain))])
    out_of_fold = softmax(logits[plain] + changes[np.arange(len(labels)), folds.of_tile])
    return KernelHead(centre, scale, anchors, basis @ coefficients[:, -1], prior), out_of_fold


def kernel_heads_graph(model: onnx.ModelProto, steps: range) -> bytes:
    """A graph of these steps alone, from `probabilities` before the first, and `features`, to `adapted`."""
    prefixes = tuple(map(_prefix, steps))
    nodes = [node for node in model.graph.node if node.name.startswith(prefixes)]
    nodes[0].input[0], nodes[-1].output[0] = "probabilities", "adapted"
    inputs = [_floats(name) for name in ("probabilities", "features") if any(name in node.input for node in nodes)]
    constants = [tensor for tensor in model.graph.initializer if tensor.name.startswith(prefixes)]
    graph = helper.make_graph(nodes, "kernel_heads", inputs, [_floats("adapted")], constants)
    alone = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    return bytes(alone.SerializeToString())


def _prefix(step: int) -> str:
    return f"adaptation{step}/"


def _floats(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, None])
