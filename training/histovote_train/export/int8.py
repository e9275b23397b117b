"""Static 8-bit quantisation, by ONNX Runtime: uint8 activations, and int8 weights with a scale for each filter.

Convolutions, and the sums, pools and concatenations between them, become integer operators. The input's scaling and
the head stay float32.
"""

import tempfile
from pathlib import Path

import onnx
from onnxruntime import quantization
from onnxruntime.quantization.quant_utils import add_pre_process_metadata

from histovote.arrays import Pixels
from histovote_train.export.draft import Draft, attributes

_OPERATORS = ["Conv", "Add", "Relu", "Clip", "MaxPool", "AveragePool", "Concat"]
_HEAD_STARTS = ("GlobalAveragePool", "ReduceMean", "Transpose", "Reshape", "Flatten")
"""What follows one of these stays float32, up to the next convolution."""
_BATCH = 4


class _Batches(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, tiles: Pixels) -> None:
        self._waiting = ({"tiles": tiles[start : start + _BATCH]} for start in range(0, len(tiles), _BATCH))

    def get_next(self) -> dict[str, Pixels] | None:
        return next(self._waiting, None)


def quantise(source: Draft, sample: Pixels) -> Draft:
    """The int8 graph of a network that has convolutions. Each tensor's range is that of its values on `sample`."""
    model = source.model()
    nodes, inside = model.graph.node, []
    feature_maps: set[str] = set()
    for number, node in enumerate(nodes):
        node.name = f"{node.op_type}{number}"
        if node.op_type == "Conv" or (feature_maps.intersection(node.input) and node.op_type not in _HEAD_STARTS):
            feature_maps.update(node.output)
            inside.append(node.name)
    # Depthwise convolutions sum in 32 bits on any CPU, and lose the most by rounding, so they keep all 8 bits.
    grouped = [node.input[1] for node in nodes if node.op_type == "Conv" and attributes(node).get("group", 1) > 1]
    depthwise = [name for name in grouped if name in source.constants and source.constants[name].shape[1] == 1]
    full_range = {name: [{"axis": 0, "reduce_range": False}] for name in depthwise}
    add_pre_process_metadata(model)  # `convert` has optimised it. Without this mark, every export logs two warnings.
    with tempfile.TemporaryDirectory() as folder:
        exact, result = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, exact)
        quantization.quantize_static(
            *(exact, result, _Batches(sample)),
            op_types_to_quantize=_OPERATORS,
            nodes_to_exclude=sorted({node.name for node in nodes} - set(inside)),
            per_channel=True,
            # Without VNNI, x86 adds pairs of products in 16 bits, which weights of 8 full bits can overflow.
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"TensorQuantOverrides": full_range},
        )
        return Draft.read(onnx.load(result))
