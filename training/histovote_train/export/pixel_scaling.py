"""Rewrites the scaling at the start of a network, where there are too few channels for vector instructions.

Left alone, it takes almost as long as all the layers of a small int8 network.
"""

import numpy as np
import onnx

from histovote_train.export.draft import Draft, Shape, attributes

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")


def vectorise_pixel_scaling(source: Draft) -> Draft:
    """Make arithmetic on `[N,H,W,3]` work on whole rows. ONNX Runtime would start a new loop for each pixel."""
    draft, shapes = source.without_nodes(), source.shapes()
    for node in source.nodes:
        shape, output = shapes.get(node.input[0], ()) if node.input else (), node.output[0]
        if len(shape) != 4 or shape[3] not in (1, 3) or min(shape[1:3]) < 2:
            draft.nodes.append(node)
        elif node.op_type in _ARITHMETIC and shape[3] == 3 and _is_one_colour(shapes.get(node.input[1], ())):
            draft.add(node.op_type, [node.input[0], _add_row(draft, node.input[1], shape, f"{output}.row")], output)
        elif node.op_type == "ReduceMean" and {"keepdims": 1} | attributes(node) == {"axes": [1, 2], "keepdims": 1}:
            _add_mean_colour(draft, node, shape[3])
        else:
            draft.nodes.append(node)
    return draft.pruned()


def _is_one_colour(shape: Shape) -> bool:
    return shape[-3:] in ((3,), (1, 3), (1, 1, 3))


def _add_row(draft: Draft, colour: str, shape: Shape, name: str) -> str:
    if colour not in draft.constants:
        return draft.add("Expand", [colour, np.array(shape[2:], np.int64)], name)
    draft.constants[name] = np.tile(draft.constants[colour].ravel(), (shape[2], 1))
    return name


def _add_mean_colour(draft: Draft, node: onnx.NodeProto, channels: int) -> None:
    output = node.output[0]
    # ReduceMean sums in an order that depends on the batch, and int8 would magnify that last bit.
    planes = draft.add("Transpose", node.input, f"{output}.planes", perm=[0, 3, 1, 2])
    means = draft.add("GlobalAveragePool", [planes], f"{output}.means")
    draft.add("Reshape", [means, np.array([-1, 1, 1, channels], np.int64)], output)
