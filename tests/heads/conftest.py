import numpy as np
import pytest
from click.testing import CliRunner
from onnx import TensorProto, helper, numpy_helper

from histovote.cli.main import main
from histovote.registry.encoder import EncoderGraph, EncoderRecord
from tests.synthetic import write_dataset


def _random_network(seed):
    kernel = np.random.default_rng(seed).standard_normal((48, 3, 4, 4), np.float32) / 255
    kernel[8:] -= kernel[8:].mean((2, 3), keepdims=True)
    nodes = [
        helper.make_node("Cast", ["tiles"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Transpose", ["floats"], ["planes"], perm=[0, 3, 1, 2]),
        helper.make_node("Conv", ["planes", "kernel"], ["filtered"], strides=[4, 4]),
        helper.make_node("Abs", ["filtered"], ["cells"]),
        helper.make_node("Transpose", ["cells"], ["feature_map"], perm=[0, 2, 3, 1]),
        helper.make_node("ReduceMean", ["cells"], ["embedding"], axes=[2, 3], keepdims=0),
    ]
    inputs = [helper.make_tensor_value_info("tiles", TensorProto.UINT8, ["N", 32, 32, 3])]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("embedding", "feature_map")]
    graph = helper.make_graph(nodes, "tiny", inputs, outputs, [numpy_helper.from_array(kernel, "kernel")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


@pytest.fixture
def add_encoder(registry):
    """Adds an encoder of one random convolution. Each precision's graph has the seed that is given for it."""

    def add(name, **seeds):
        def fill(folder):
            for precision, seed in seeds.items():
                (folder / f"{precision}.onnx").write_bytes(_random_network(seed))
            graphs = {precision: EncoderGraph(file=f"{precision}.onnx") for precision in seeds}
            return EncoderRecord(name=name, input_size=32, embedding_size=48, graphs=graphs, licence="CC0")

        registry.encoders.add(name, fill)

    return add


@pytest.fixture(scope="session")
def tiles(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("labelled") / "tiles", per_class=30, size=32, groups=6)


@pytest.fixture
def train(registry):
    def run(data, *arguments):
        command = ["train", data, "--name", "lab", "--registry", registry.root, *arguments]
        return CliRunner().invoke(main, [str(each) for each in command], catch_exceptions=False)

    return run
