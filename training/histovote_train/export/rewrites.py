"""Rewrites that ONNX Runtime's own optimiser misses: merges of neighbouring nodes, and faster scaling of pixels."""

import numpy as np
import onnx

from histovote.runtime.graph_builder import Array, GraphBuilder, attributes


def fuse_nodes(source: GraphBuilder) -> GraphBuilder:
    graph = source.copy(nodes=False)
    makers = {name: node for node in source.nodes for name in node.output}
    for node in source.nodes:
        before = makers.get(node.input[0], onnx.NodeProto()) if node.input else onnx.NodeProto()
        if not (_pad_inside_pool(graph, node, before, makers) or _join_batch_norm(graph, node, before)):
            graph.nodes.append(node)
    return graph.pruned()


def is_rectifier(node: onnx.NodeProto, constants: dict[str, Array]) -> bool:
    """Whether the node is a ReLU, with or without a ceiling."""
    return bool(node.op_type == "Relu" or (node.op_type == "Clip" and constants.get(node.input[1]) == 0))


def _pad_inside_pool(
    graph: GraphBuilder, pool: onnx.NodeProto, pad: onnx.NodeProto, makers: dict[str, onnx.NodeProto]
) -> bool:
    """After a ReLU, a border of zeros never wins a max pool, so the pool's own padding does the same with no copy."""
    if (pad.op_type, pool.op_type) != ("Pad", "MaxPool") or len(pad.input) != 2 or pad.input[1] not in graph.constants:
        return False
    settings = attributes(pool)
    sides = graph.constants[pad.input[1]].reshape(2, -1)
    if (
        not is_rectifier(makers.get(pad.input[0], onnx.NodeProto()), graph.constants)
        or attributes(pad).get("mode", b"constant") != b"constant"
        or settings.get("auto_pad", b"NOTSET") != b"NOTSET"
        or any(settings.get("pads", ()))
        or sides[:, :2].any()
        or (sides[:, 2:] >= settings["kernel_shape"]).any()
    ):
        return False
    graph.add("MaxPool", *pad.input[:1], named=pool.output[0], **settings | {"pads": sides[:, 2:].ravel().tolist()})
    return True


def _join_batch_norm(graph: GraphBuilder, add: onnx.NodeProto, multiply: onnx.NodeProto) -> bool:
    """A batch norm with no convolution before it, as in DenseNet, arrives as a product and a sum."""
    if (multiply.op_type, add.op_type) != ("Mul", "Add"):
        return False
    gain, shift = (graph.constants.get(node.input[1], np.empty(0)) for node in (multiply, add))
    if gain.size < 2 or not gain.shape == shift.shape == (1, gain.size, 1, 1):
        return False
    mean, variance = np.zeros(gain.size, np.float32), np.ones(gain.size, np.float32)
    # cuDNN has refused an epsilon below 1e-5.
    inputs = [multiply.input[0], gain.ravel(), shift.ravel(), mean, variance - np.float32(2**-10)]
    graph.add("BatchNormalization", *inputs, named=add.output[0], epsilon=2**-10)
    return True


_ARITHMETIC = ("Add", "Sub", "Mul", "Div")


def vectorise_pixel_scaling(source: GraphBuilder) -> GraphBuilder:
    """Make arithmetic on `[N,H,W,3]` work on whole rows. ONNX Runtime would start a new loop for each pixel.

    That takes almost as long as all the layers of a small int8 network.
    """
    graph, shapes = source.copy(nodes=False), source.shapes()
    for node in source.nodes:
        shape, output = shapes.get(node.input[0], ()) if node.input else (), node.output[0]
        if len(shape) != 4 or shape[3] not in (1, 3) or min(shape[1:3]) < 2:
            graph.nodes.append(node)
        elif node.op_type in _ARITHMETIC and shape[3] == 3 and _is_one_colour(shapes.get(node.input[1], ())):
            graph.add(node.op_type, node.input[0], _add_row(graph, node.input[1], shape, f"{output}.row"), named=output)
        elif node.op_type == "ReduceMean" and {"keepdims": 1} | attributes(node) == {"axes": [1, 2], "keepdims": 1}:
            _add_mean_colour(graph, node, shape[3])
        else:
            graph.nodes.append(node)
    return graph.pruned()


def _is_one_colour(shape: tuple[int, ...]) -> bool:
    return shape[-3:] in ((3,), (1, 3), (1, 1, 3))


def _add_row(graph: GraphBuilder, colour: str, shape: tuple[int, ...], name: str) -> str:
    if colour not in graph.constants:
        return graph.add("Expand", colour, np.array(shape[2:], np.int64), named=name)
    graph.constants[name] = np.tile(graph.constants[colour].ravel(), (shape[2], 1))
    return name


def _add_mean_colour(graph: GraphBuilder, node: onnx.NodeProto, channels: int) -> None:
    output = node.output[0]
    # ReduceMean sums in an order that depends on the batch, and int8 would magnify that last bit.
    planes = graph.add("Transpose", *node.input, named=f"{output}.planes", perm=[0, 3, 1, 2])
    means = graph.add("GlobalAveragePool", planes, named=f"{output}.means")
    graph.add("Reshape", means, np.array([-1, 1, 1, channels], np.int64), named=output)
