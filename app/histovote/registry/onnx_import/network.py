"""An ONNX file made elsewhere: how to feed it, and a graph round it that takes uint8 tiles in batches of any size."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.version_converter
from onnx import TensorProto, helper

from histovote.arrays import Floats, Pixels
from histovote.errors import ModelError, UsageError
from histovote.registry.disk import reading
from histovote.registry.graphs import external_tensors, read_graph
from histovote.registry.onnx_import.settings import PREPROCESSING, Preprocessing
from histovote.registry.version import runtime_errors
from histovote.runtime.cpu import CpuGraph, Outputs
from histovote.runtime.graph_builder import GraphBuilder, rename, store_weights, stored_values, submessages

MAX_BATCH = 1024

_PIXEL_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.UINT8)
_INNER = "foreign/"
_OLDEST_OPSET = 11
"""The nodes added here mean the same in every opset from this one on."""


@dataclass(frozen=True)
class OnnxNetwork:
    graph: GraphBuilder
    target: Path
    """Where graphs are written to be tried. The weights lie beside it."""
    channels_first: bool
    batch: int
    """The batch size that it insists on, or 1."""
    tile_size: int
    preprocessing: Preprocessing

    @classmethod
    def read(
        cls, path: Path, target: Path, tile_size: int | None, steps: Preprocessing | None, usual_size: int | None = None
    ) -> "OnnxNetwork":
        """`usual_size` is for a graph that takes images of any size, if no `tile_size` is asked for."""
        with reading("it"):
            graph = _read_with_weights(path)
        # Batch normalisation has further outputs only when it uses the batch's own statistics.
        if any(node.op_type == "BatchNormalization" and len(node.output) > 1 for node in graph.nodes):
            raise ModelError(
                "bad_graph", "It was exported in training mode. Export it again, in PyTorch after .eval()."
            )
        # Old exporters list the weights among the inputs.
        inputs = graph.inputs = [value for value in graph.inputs if value.name not in graph.constants]
        if len(inputs) != 1:
            raise ModelError("bad_graph", f"It takes {[value.name for value in inputs]}, not one batch of images.")
        tensor = inputs[0].type.tensor_type
        shape = [dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim]
        if len(shape) != 4 or 3 not in (shape[1], shape[3]) or tensor.elem_type not in _PIXEL_TYPES:
            found = helper.printable_value_info(inputs[0])
            raise ModelError("bad_graph", f"It takes {found}, not RGB as float or uint8 [N,3,H,W] or [N,H,W,3].")
        if (batch := shape[0] or 1) > MAX_BATCH:
            raise ModelError("bad_graph", f"Its batch size is fixed at {batch:,}. The limit is {MAX_BATCH:,}.")
        size = _tile_size(shape[2:] if shape[1] == 3 else shape[1:3], tile_size, usual_size)
        steps = _preprocessing(tensor.elem_type, steps)
        return cls(store_weights([graph], target.with_suffix(".weights"))[0], target, shape[1] == 3, batch, size, steps)

    def run(self, tiles: Pixels, inner: Sequence[str] = ()) -> Outputs:
        """As its makers would run it: each output, and each tensor of `inner`, that has floats for each tile."""
        graph, batch = self.graph.copy(), self.batch
        graph.outputs += [onnx.ValueInfoProto(name=name) for name in inner]
        pixels = self.preprocessing.apply(tiles).transpose((0, 3, 1, 2) if self.channels_first else (0, 1, 2, 3))
        pixels = pixels.astype(helper.tensor_dtype_to_np_dtype(graph.inputs[0].type.tensor_type.elem_type))
        parts = defaultdict(list)
        with runtime_errors("it"):
            loaded = self._load(graph)
            for first in range(0, len(tiles), batch):
                feed = {graph.inputs[0].name: pixels.take(range(first, first + batch), axis=0, mode="wrap")}
                for name, values in loaded.feed(feed, loaded.outputs).items():
                    if isinstance(values, np.ndarray) and values.dtype.kind == "f" and values.size % batch == 0:
                        batched = values.ndim > 1 and len(values) == batch
                        parts[name].append(values if batched else values.reshape(batch, values.size // batch))
        return {name: np.concatenate(found, dtype=np.float32)[: len(tiles)] for name, found in parts.items()}

    def wrap(self, tiles: Pixels, expected: Outputs) -> tuple[GraphBuilder, list[str], bool]:
        """A graph from `tiles` to the tensors `expected`, which four tiles are proved to get, alone or among others.

        Gives the graph, which has no outputs yet, its names for those tensors, and whether it loops over batches.
        """
        if not all(np.isfinite(values).all() for values in expected.values()):
            raise ModelError("bad_graph", "It gives NaN or infinity. Check the preprocessing.")
        # A batch size is often fixed only in the declared shapes, and such a network is faster without the loop.
        # The loop also serves a network that claims any size, but fails on larger batches or mixes their tiles.
        try:
            return *self._checked(tiles, expected, looped=False), False
        except ModelError:
            return *self._checked(tiles, expected, looped=True), True

    def _load(self, graph: GraphBuilder) -> CpuGraph:
        graph.write(self.target)
        return CpuGraph(self.target)

    def _checked(self, tiles: Pixels, expected: Outputs, *, looped: bool) -> tuple[GraphBuilder, list[str]]:
        model = self.graph.model()
        nodes = (part for part in submessages(model.graph) if isinstance(part, onnx.NodeProto))
        rename(model, {name: _INNER + name for node in nodes for name in (*node.input, *node.output) if name})
        graph = GraphBuilder.read(model)
        inner, graph.nodes, graph.inputs, graph.outputs = graph.nodes, [], [], []
        graph.input("tiles", ["N", self.tile_size, self.tile_size, 3], np.uint8)
        shapes = {_INNER + name: values.shape[1:] for name, values in expected.items()}
        names = self._add_loop(graph, inner, shapes) if looped else self._add_run(graph, inner, shapes)
        trial = graph.copy()
        for name in names:
            trial.output(name, name)
        with runtime_errors("it"):
            session = self._load(trial).session
            together = session.run(names, {"tiles": tiles[:4]})
            same = all(map(_close, together, (values[:4] for values in expected.values())))
            for rows in ([3, 0, 2], [1], [2, 2]):
                pairs = zip(session.run(names, {"tiles": tiles[rows]}), together, strict=True)
                same = same and all(_close(some, every[rows], 2e-4) for some, every in pairs)
        if not same:
            raise ModelError(
                "bad_graph",
                "Its answer for a tile changes from run to run, or with the other tiles in the batch. "
                "Was it exported in training mode?",
            )
        return graph, names

    def _add_run(
        self, graph: GraphBuilder, inner: list[onnx.NodeProto], shapes: dict[str, tuple[int, ...]]
    ) -> list[str]:
        add, steps, pixels, fed = graph.add, self.preprocessing, graph.inputs[0].name, self.graph.inputs[0]
        if self.channels_first:
            pixels = add("Transpose", pixels, perm=[0, 3, 1, 2])
        if steps.bgr:
            pixels = add("Gather", pixels, [2, 1, 0], axis=1 if self.channels_first else 3)
        mean, std = np.array([steps.mean, steps.std], float).reshape((2, 3, 1, 1) if self.channels_first else (2, 3))
        if fed.type.tensor_type.elem_type != TensorProto.UINT8:
            pixels = add("Cast", pixels, to=TensorProto.FLOAT)
            pixels = add("Sub", add("Mul", pixels, 1 / (steps.divisor * std)), mean / std)
        add("Cast", pixels, to=fed.type.tensor_type.elem_type, named=_INNER + fed.name)
        graph.nodes += inner
        return [add("Reshape", add("Cast", name, to=TensorProto.FLOAT), [-1, *shape]) for name, shape in shapes.items()]

    def _add_loop(
        self, graph: GraphBuilder, inner: list[onnx.NodeProto], shapes: dict[str, tuple[int, ...]]
    ) -> list[str]:
        """Fill up the last batch with copies of the first tile, scan over the batches, and drop the copies' answers."""
        add, body, whole = graph.add, GraphBuilder(prefix="batch/"), [self.batch, self.tile_size, self.tile_size, 3]
        body.input("batch/tiles", whole, np.uint8)
        for name, shape in zip(self._add_run(body, inner, shapes), shapes.values(), strict=True):
            body.output(name, name, [self.batch, *shape])
        count = add("Slice", add("Shape", "tiles"), [0], [1])
        copies = add("Gather", "tiles", add("Expand", [0], add("Mod", add("Neg", count), [self.batch])), axis=0)
        batches = add("Reshape", add("Concat", "tiles", copies, axis=0), [-1, *whole])
        scanned = {f"scanned/{name}": shape for name, shape in shapes.items()}
        graph.nodes.append(helper.make_node("Scan", [batches], [*scanned], body=body.model().graph, num_scan_inputs=1))
        return [add("Slice", add("Reshape", name, [-1, *shape]), [0], count) for name, shape in scanned.items()]


def _close(found: Floats, expected: Floats, share: float = 0.01) -> bool:
    return found.shape == expected.shape and bool(np.abs(found - expected).max() <= share * np.abs(expected).max())


def _read_with_weights(path: Path) -> GraphBuilder:
    """In a recent enough opset. Weights that lie in other files are mapped where they can be, and not read."""
    if (size := path.stat().st_size) >= 2**31:
        raise ModelError("graph_too_large", f"It has {size:,} bytes. Past 2 GiB, its weights must lie in another file.")
    model, mapped = read_graph(path), {}
    plain = (*_PIXEL_TYPES, TensorProto.INT8)
    names = {tensor.name for tensor in model.graph.initializer if tensor.data_type in plain}
    try:
        for location, tensor in list(external_tensors(model)):
            file = path.parent / location
            if file.resolve() != path.parent.resolve() / location or not file.is_file():
                raise ModelError(
                    "bad_path", f"Its weights, {location!r}, must lie beside it as a plain file, not a link."
                )
            if tensor.name in names:
                mapped[tensor.name] = stored_values(tensor, file)
            else:
                onnx.external_data_helper.load_external_data_for_tensor(tensor, str(path.parent))
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")
        graph = GraphBuilder.read(_in_recent_opset(model))
    except (ValueError, onnx.checker.ValidationError) as error:
        raise ModelError("bad_graph", f"Its weights are damaged or cut short ({error}). Copy them again.") from error
    graph.constants, graph.stored = graph.constants | mapped, {}
    return graph


def _in_recent_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    try:
        return onnx.version_converter.convert_version(model, _OLDEST_OPSET) if opset < _OLDEST_OPSET else model
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise ModelError("bad_graph", f"Opset {opset} is too old. Export it in {_OLDEST_OPSET} or later.") from error


def _tile_size(sides: list[int | None], asked: int | None, usual: int | None) -> int:
    sizes = {side for side in (*sides, asked) if side}
    if not sizes and usual:
        return usual
    if not sizes:
        raise UsageError("bad_tile_size", "It takes images of any size. Give the one it was trained at: --tile-size.")
    if len(sizes) > 1:
        square = f"{asked} x {asked}" if asked else "square"
        raise UsageError("bad_tile_size", f"It takes {sides[0]} x {sides[1]} pixels, not {square} tiles.")
    if not 8 <= (size := sizes.pop()) <= 4096:
        raise UsageError("bad_tile_size", f"A tile's side must be 8 to 4,096 pixels, not {size:,}.")
    return size


def _preprocessing(pixel_type: int, asked: Preprocessing | None) -> Preprocessing:
    if pixel_type != onnx.TensorProto.UINT8:
        if asked is None:
            raise UsageError(
                "bad_preprocessing",
                "It takes floats, and a wrong scale would give wrong answers without a sign. Say how its training "
                f"scaled pixels: --preprocess {'|'.join(PREPROCESSING)}, or --mean and --std.",
            )
        return asked
    if asked not in (None, PREPROCESSING["raw"], Preprocessing(divisor=1, bgr=True)):
        raise UsageError("bad_preprocessing", "It takes uint8 pixels, so it scales them itself. Use --preprocess raw.")
    return asked or PREPROCESSING["raw"]
