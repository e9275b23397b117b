"""Merges of neighbouring nodes that ONNX Runtime's own optimiser misses. None changes a result."""

import numpy as np
import onnx

from histovote_train.export.draft import Array, Draft, attributes


def fuse_nodes(source: Draft) -> Draft:
    draft = source.without_nodes()
    makers = {name: node for node in source.nodes for name in node.output}
    for node in source.nodes:
        before = makers.get(node.input[0], onnx.NodeProto()) if node.input else onnx.NodeProto()
        if not (_pad_inside_pool(draft, node, before, makers) or _join_batch_norm(draft, node, before)):
            draft.nodes.append(node)
    return draft.pruned()


def is_rectifier(node: onnx.NodeProto, constants: dict[str, Array]) -> bool:
    """Whether the node is a ReLU, with or without a ceiling."""
    return bool(node.op_type == "Relu" or (node.op_type == "Clip" and constants.get(node.input[1]) == 0))


def _pad_inside_pool(
    draft: Draft, pool: onnx.NodeProto, pad: onnx.NodeProto, makers: dict[str, onnx.NodeProto]
) -> bool:
    """After a ReLU, a border of zeros never wins a max pool, so the pool's own padding does the same with no copy."""
    if (pad.op_type, pool.op_type) != ("Pad", "MaxPool") or len(pad.input) != 2 or pad.input[1] not in draft.constants:
        return False
    settings = attributes(pool)
    sides = draft.constants[pad.input[1]].reshape(2, -1)
    if (
        not is_rectifier(makers.get(pad.input[0], onnx.NodeProto()), draft.constants)
        or attributes(pad).get("mode", b"constant") != b"constant"
        or settings.get("auto_pad", b"NOTSET") != b"NOTSET"
        or any(settings.get("pads", ()))
        or sides[:, :2].any()
        or (sides[:, 2:] >= settings["kernel_shape"]).any()
    ):
        return False
    draft.add("MaxPool", pad.input[:1], pool.output[0], **settings | {"pads": sides[:, 2:].ravel().tolist()})
    return True


def _join_batch_norm(draft: Draft, add: onnx.NodeProto, multiply: onnx.NodeProto) -> bool:
    """A batch norm with no convolution before it, as in DenseNet, arrives as a product and a sum."""
    if (multiply.op_type, add.op_type) != ("Mul", "Add"):
        return False
    gain, shift = (draft.constants.get(node.input[1], np.empty(0)) for node in (multiply, add))
    if gain.size < 2 or not gain.shape == shift.shape == (1, gain.size, 1, 1):
        return False
    mean, variance = np.zeros(gain.size, np.float32), np.ones(gain.size, np.float32)
    # cuDNN has refused an epsilon below 1e-5.
    inputs = [multiply.input[0], gain.ravel(), shift.ravel(), mean, variance - np.float32(2**-10)]
    draft.add("BatchNormalization", inputs, add.output[0], epsilon=2**-10)
    return True
