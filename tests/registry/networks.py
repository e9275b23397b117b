"""Small ONNX networks in the styles that other frameworks export, and the same sums in NumPy."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from histovote.model.fusion import softmax
from histovote.registry.import_settings import PREPROCESSING
from histovote_train.encoders.add import add_encoder
from histovote_train.encoders.conversion import EncoderOptions

SIZE = 16
RNG = np.random.default_rng(0)
HIDDEN = RNG.normal(size=(3 * SIZE * SIZE, 6)).astype(np.float32) / 12
HEAD = RNG.normal(size=(6, 3)).astype(np.float32) * 2


def features(pixels):
    return np.tanh(pixels.reshape(len(pixels), -1) @ HIDDEN)


def probabilities(pixels, width=3):
    logits = features(pixels) @ HEAD[:, :width]
    return softmax(np.hstack([0 * logits, logits]) if width == 1 else logits)


def write_network(
    path,
    *,
    shape=("N", 3, SIZE, SIZE),
    rows=-1,
    last="Identity",
    width=3,
    opset=17,
    dtype=TensorProto.FLOAT,
    divisor=1,
    mix=False,
    twice=False,
    **saving,
):
    """`rows` bakes a batch size into the graph, and `mix` makes a tile's answer depend on the others'."""
    # Its names are the ones that the wrapper uses, on purpose.
    nodes = [
        helper.make_node("Cast", ["tiles"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Reshape", ["floats", "rows"], ["flat"]),
        helper.make_node("MatMul", ["flat", "hidden"], ["sums"]),
        helper.make_node("Softmax", ["sums"], ["features"], axis=0)
        if mix
        else helper.make_node("Tanh", ["sums"], ["features"]),
        helper.make_node("Gemm", ["features", "head", "bias"], ["logits"]),
        helper.make_node(last, ["logits"], ["probabilities"]),
    ]
    weights = {
        "rows": np.array([rows, 3 * SIZE * SIZE]),
        "hidden": HIDDEN / divisor,
        "head": HEAD[:, :width],
        "bias": np.zeros(width, np.float32),
    }
    inputs = [helper.make_tensor_value_info("tiles", dtype, shape)]
    tensors = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    if opset < 9:
        inputs += [helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims) for tensor in tensors]
    names = ["probabilities", "logits"] if twice else ["probabilities"]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [shape[0], width]) for name in names]
    graph = helper.make_graph(nodes, "net", inputs, outputs, tensors)
    onnx.save(helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)]), path, **saving)
    return path


_SHAPES = {"patch": (32, 3, 4, 4), "prefix": (1, 5, 32), "mix": (21, 21), "up": (32, 48), "down": (48, 32)}
TOKEN_WEIGHTS = {name: (RNG.normal(size=shape) / 5).astype(np.float32) for name, shape in _SHAPES.items()}


def tokens(tiles):
    """What `write_transformer`'s network gives for uint8 tiles: a class token, four registers and 16 patches."""
    weights = TOKEN_WEIGHTS
    cells = (tiles / 127.5 - 1).reshape(-1, 4, 4, 4, 4, 3)
    patches = np.einsum("nyaxbc,kcab->nyxk", cells, weights["patch"]).reshape(-1, 16, 32)
    joined = np.concatenate([weights["prefix"].repeat(len(tiles), 0), patches], 1)
    return weights["mix"] @ (joined + np.maximum(joined @ weights["up"], 0) @ weights["down"])


def write_transformer(path, *, batch="N", outputs=("tokens",), **saving):
    """A transformer's layers in small, for pixels in -1..1. A number as `batch` is baked into the graph."""
    node = helper.make_node
    nodes = [
        node("Conv", ["pixels", "patch"], ["map"], strides=[4, 4]),
        node("Reshape", ["map", "flat"], ["columns"]),
        node("Transpose", ["columns"], ["patches"], perm=[0, 2, 1]),
        node("MatMul", ["zeros", "patches"], ["blank"]),
        node("Add", ["blank", "prefix"], ["first"]),
        node("Concat", ["first", "patches"], ["joined"], axis=1),
        node("MatMul", ["joined", "up"], ["wide"]),
        node("Relu", ["wide"], ["active"]),
        node("MatMul", ["active", "down"], ["change"]),
        node("Add", ["joined", "change"], ["sums"]),
        node("MatMul", ["mix", "sums"], ["tokens"]),
    ]
    constants = {"flat": np.array([-1 if batch == "N" else batch, 32, 16]), "zeros": np.zeros((5, 16), np.float32)}
    graph = helper.make_graph(
        nodes,
        "net",
        [helper.make_tensor_value_info("pixels", TensorProto.FLOAT, [batch, 3, SIZE, SIZE])],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in (TOKEN_WEIGHTS | constants).items()],
    )
    onnx.save(helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)]), path, **saving)
    return path


def add_transformer(registry, folder, name="tiny", **options):
    """Add that network as an encoder whose embedding is, by default, `tokens(tiles)[:, 0]`."""
    settings = EncoderOptions(**{"preprocessing": PREPROCESSING["signed"], "pooling": "class"} | options)
    return add_encoder(registry, str(write_transformer(folder / "net.onnx")), name, settings)
