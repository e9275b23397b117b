"""A linear head on an encoder's embeddings: its fit, with cross-validation, and its ONNX graph."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from histovote.arrays import Floats, Indices, evenly
from histovote.data.tile_store import DiskArray, in_batches
from histovote.heads.folds import Folds
from histovote.heads.logistic import fit_logistic, whitening
from histovote.model.fusion import softmax

_SAMPLE = 1536
"""The rows that give the means, the deviations and the principal components."""
_COMPONENTS = 1024


@dataclass(frozen=True, eq=False)
class Scaler:
    mean: Floats
    deviation: Floats

    @classmethod
    def fit(cls, embeddings: DiskArray) -> "Scaler":
        rows = embeddings[evenly(len(embeddings), _SAMPLE)]
        # A value that hardly varies in these tiles may vary in others, and must not then outweigh the rest.
        deviation = rows.std(0)
        return cls(rows.mean(0), deviation + np.float32(0.02 * np.median(deviation) + 1e-3 * deviation.mean() + 1e-6))

    def __call__(self, embeddings: Floats) -> Floats:
        return (embeddings - self.mean) / self.deviation


@dataclass(frozen=True, eq=False)
class LinearHead:
    """One fit for each fold, then one on all tiles."""

    scaler: Scaler
    weights: Floats
    """`[D,K,C]`, for scaled embeddings."""
    bias: Floats
    """`[K,C]`"""

    def probabilities(self, embeddings: Floats, fits: Indices | int = -1) -> Floats:
        """`[N,C]`, each row from the fit that `fits` gives it."""
        logits = np.tensordot(self.scaler(embeddings), self.weights, 1) + self.bias
        return softmax(logits[np.arange(len(logits)), fits])

    def times(self, factors: Floats) -> "LinearHead":
        """With each fit's logits multiplied by its factor."""
        return LinearHead(self.scaler, self.weights * factors[:, None], self.bias * factors[:, None])

    def graph(self, source: str, with_maps: bool) -> onnx.ModelProto:
        """The last fit, on the encoder's output `source`. Its `features` are the scaled embedding."""
        width, _, classes = self.weights.shape
        constants = {"mean": self.scaler.mean, "deviation": self.scaler.deviation}
        constants |= {"weights": self.weights[:, -1], "bias": self.bias[-1]}
        inputs = {source: ["N", width]}
        outputs = {"probabilities": ["N", classes], "features": ["N", width]}
        nodes = [
            helper.make_node("Sub", [source, "mean"], ["centred"]),
            helper.make_node("Div", ["centred", "deviation"], ["features"]),
            helper.make_node("Gemm", ["features", "weights", "bias"], ["logits"]),
            helper.make_node("Softmax", ["logits"], ["probabilities"]),
        ]
        if with_maps:
            mean, kernel = self.scaler.mean, self.weights[:, -1] / self.scaler.deviation[:, None]
            inputs["feature_map"], outputs["class_maps"] = ["M", "h", "w", width], ["M", "h", "w", classes]
            # An input with a default is optional: the large feature map is fed only when class maps are wanted.
            constants |= {"feature_map": mean[None, None, None], "kernel": kernel, "usual": mean @ kernel}
            nodes += [
                helper.make_node("MatMul", ["feature_map", "kernel"], ["weighted"]),
                helper.make_node("Sub", ["weighted", "usual"], ["class_maps"]),
            ]
        ends = [
            [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in e.items()] for e in (inputs, outputs)
        ]
        tensors = [numpy_helper.from_array(np.ascontiguousarray(value), name) for name, value in constants.items()]
        graph = helper.make_graph(nodes, "head", ends[0], ends[1], tensors)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def fit_head(
    embeddings: DiskArray, labels: Indices, folds: Folds, classes: int, penalty: float, scratch: Path
) -> LinearHead:
    """`embeddings` holds the same number of views of each tile, one after another. `scratch` is a file to work in."""
    views, scaler = len(embeddings) // len(labels), Scaler.fit(embeddings)
    length = np.float32(np.sqrt(embeddings.shape[1]))
    rows = scaler(embeddings[evenly(len(embeddings), _SAMPLE)]) / length
    basis = rows.T @ whitening(rows @ rows.T, _COMPONENTS) / length
    with_ones = (np.pad(scaler(batch) @ basis, ((0, 0), (0, 1)), constant_values=1) for batch in in_batches(embeddings))
    components = DiskArray.write(scratch, with_ones)
    weights = folds.training_weights(labels).repeat(views, axis=0) / np.float32(views)
    coefficients = fit_logistic(components, labels.repeat(views), weights, classes, penalty)
    return LinearHead(scaler, np.tensordot(basis, coefficients[:-1], 1).astype(np.float32), coefficients[-1])
