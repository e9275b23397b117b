"""An ensemble as the two ONNX graphs that `model/slide_model.py` describes."""

import numpy as np

from histovote.arrays import Floats
from histovote.runtime.graph_builder import GraphBuilder
from histovote.slide_models.ensemble import Ensemble, Scaling
from histovote.slide_models.members import HEADS, SCORE_LIMIT
from histovote.slide_models.pooling import DIRECTIONS, REACH, SHARPNESS, Space


def tile_graph(space: Space, ensemble: Ensemble) -> GraphBuilder:
    """Its terms are the projections, their exponentials both ways, and each attending model's `[K,P,2]`."""
    graph, width, attention = GraphBuilder(), len(space.mean), ensemble.attention
    add = graph.add
    tiles = add("Div", add("Sub", graph.input("features", ["N", width]), space.mean), space.deviation)
    along = add("Clip", add("MatMul", tiles, space.directions), -REACH, REACH)
    raised = add("Exp", add("Mul", along, SHARPNESS))
    scores = add("MatMul", tiles, space.whitening @ attention.weights.reshape(-1, width).T)
    joining = np.kron(np.eye(attention.offsets[..., 0].size), HEADS.T) * np.exp(-attention.offsets.reshape(-1, 1))
    attended = add("MatMul", add("Exp", add("Clip", scores, -SCORE_LIMIT, SCORE_LIMIT)), joining)
    graph.output("terms", add("Concat", along, raised, add("Reciprocal", raised), attended, axis=1), ["N", None])
    return graph


def slide_graph(ensemble: Ensemble) -> GraphBuilder:
    graph, (outputs, models, _) = GraphBuilder(), ensemble.attention.offsets.shape
    add, weights = graph.add, ensemble.weights
    ends = [0, DIRECTIONS, 3 * DIRECTIONS, 3 * DIRECTIONS + 2 * outputs * models]
    pooled = graph.input("pooled", [ends[-1]])
    means, raised, attended = (add("Slice", pooled, [ends[part]], [ends[part + 1]]) for part in range(3))

    def ridge(values: str, scaling: Scaling, forwards: Floats, backwards: Floats) -> tuple[str, str]:
        """Members' scores, `[K,m]`, and their slopes, `[K,m,F]`, from the weights of values above and below 0."""
        values = add("Sub", values, scaling.centre)
        length = add("Sqrt", add("Add", add("ReduceSumSquare", values), scaling.floor))
        slopes = add("Div", add("Where", add("Greater", values, 0.0), forwards, backwards), length)
        return add("MatMul", slopes, values), slopes

    forwards, backwards = np.split(np.stack(ensemble.ridge[:2], 1), 2, -1)
    of_means, mean_slopes = ridge(means, ensemble.scalings[0], forwards, -backwards)
    logs, linear = add("Log", raised), ensemble.ridge[2][:, None]
    of_maxima, slopes = ridge(add("Sub", logs, add("ReduceMean", logs)), ensemble.scalings[1], linear, linear)
    attended = add("Reshape", attended, [outputs, models, 2])
    of_attention = add("ReduceMean", add("Log", attended), axes=[1], keepdims=0)
    scores = add("Sub", add("Concat", of_means, of_maxima, of_attention, axis=1), ensemble.centres)
    evidence = add("Einsum", weights[..., :-1], scores, equation="kvm,km->kv")
    graph.output("logits", add("Add", evidence, weights[..., -1]), [outputs, weights.shape[1]])
    graph.output("evidence", add("Gather", evidence, 0, axis=1), [outputs])

    # What an attending member has found goes to the tiles that it attended to. Finding nothing is no one tile's doing.
    found = add("Relu", add("Mul", add("Slice", scores, [3], [5], [1]), weights[:, 0, 3:5] / models))
    attention = add("Div", add("Unsqueeze", found, [1]), attended)
    attention = add("Mul", attention, np.eye(outputs)[:, :, None, None])
    parts = (
        add("MatMul", weights[:, :1, :2], mean_slopes),
        add("Div", add("Mul", slopes, weights[:, :1, 2:3]), raised),
        add("Reshape", attention, [outputs, 1, -1]),
    )
    graph.output("slopes", add("Squeeze", add("Concat", *parts, axis=2), [1]), [outputs, ends[-1]])
    return graph
