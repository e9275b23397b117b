"""Speeds up the scaling at the start of a network, where three channels are too few for vector instructions.

Left alone, it takes almost as long as all the layers of a small int8 network.
"""

import numpy as np

from histovote_train.export.draft import Draft, Shape, attributes

_MEAN_COLOUR = {"axes": [1, 2], "keepdims": 1}


def widen_colour_maths(source: Draft) -> Draft:
    """Make arithmetic on `[N,H,W,3]` work on whole rows. ONNX Runtime would start a new loop for each pixel."""
    draft, shapes = source.without_nodes(), source.shapes()
    for node in source.nodes:
        shape, output = shapes.get(node.input[0], ()) if node.input else (), node.output[0]
        if len(shape) != 4 or shape[3] != 3 or min(shape[1:3]) < 2:
            draft.nodes.append(node)
        elif node.op_type in ("Add", "Sub", "Mul", "Div") and _is_one_colour(shapes.get(node.input[1], ())):
            colour = node.input[1]
            if colour in source.constants:
                row = np.tile(source.constants[colour].ravel(), (shape[2], 1))
                draft.add(node.op_type, [node.input[0], row], output)
            else:
                wide = draft.add("Expand", [colour, np.array(shape[2:], np.int64)], f"{output}.row")
                draft.add(node.op_type, [node.input[0], wide], output)
        elif node.op_type == "ReduceMean" and {"keepdims": 1} | attributes(node) == _MEAN_COLOUR:
            columns = draft.add("ReduceMean", node.input, f"{output}.columns", axes=[1])
            # A second ReduceMean would sum in an order that depends on the batch, and int8 would magnify that last bit.
            planes = draft.add("Transpose", [columns], f"{output}.planes", perm=[0, 3, 1, 2])
            means = draft.add("GlobalAveragePool", [planes], f"{output}.means")
            draft.add("Reshape", [means, np.array([-1, 1, 1, 3], np.int64)], output)
        else:
            draft.nodes.append(node)
    return draft.pruned()


def _is_one_colour(shape: Shape) -> bool:
    return shape[-3:] in ((3,), (1, 3), (1, 1, 3))
