"""A transformer's linear layers in int8."""

import numpy as np

from histovote.registry.graphs import read_graph
from histovote.runtime.graph_builder import GraphBuilder, stored_values
from histovote_train.encoders import int8
from histovote_train.encoders.conversion import FLOAT32_GRAPH, FLOAT32_WEIGHTS, check_tiles
from tests.synthetic import write_dataset

SIDE = 32


def test_tokens_that_are_alike_share_no_error(tmp_path):
    """Each row of a tile is a token here. Half of them are tissue of one colour, and half are glass."""
    rng, graph = np.random.default_rng(0), GraphBuilder()
    graph.input("tiles", ["N", SIDE, SIDE, 3], np.uint8)
    rows = graph.add("Reshape", graph.add("Cast", "tiles", to=1), [-1, SIDE, 3 * SIDE])
    graph.output("tokens", graph.add("MatMul", rows, rng.normal(size=(3 * SIDE, 8))))
    graph.write(tmp_path / FLOAT32_GRAPH, FLOAT32_WEIGHTS)
    source = GraphBuilder.read(read_graph(tmp_path / FLOAT32_GRAPH))
    noise = rng.integers(0, 256, (4, SIDE, SIDE, 3), np.uint8)
    quantised = int8.to_int8(source, tmp_path, int8.measure_inputs(source, tmp_path, noise))
    quantised.constants |= {name: stored_values(t, tmp_path / FLOAT32_WEIGHTS) for name, t in source.stored.items()}
    quantised.stored = {}

    edge = np.full((1, SIDE, SIDE, 3), 243, np.uint8)
    edge[:, : SIDE // 2] = 170, 90, 160
    errors = [np.abs(quantised.run(each)["tokens"] - graph.run(each)["tokens"]).max() for each in (edge, noise)]
    assert errors[0] < 0.02 and errors[1] > 1


def test_tiles_with_glass_both_calibrate_and_judge(tmp_path):
    tiles = check_tiles(SIDE, write_dataset(tmp_path / "tiles", 3), with_tissue=False)
    glass = (tiles == 243).all(3).mean((1, 2))
    for part in (glass[::2], glass[1::2]):
        assert part.max() >= 0.5 and np.median(part) < 0.5
