"""ONNX networks made elsewhere: wrapped to take uint8 tiles in batches of any size, and published as members."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
from onnx import TensorProto, helper

from histovote.arrays import Floats, Pixels
from histovote.errors import HistovoteError, ModelError, UsageError
from histovote.files import hash_file
from histovote.imaging.resample import check_mpp
from histovote.model.card import Card, Graph, Member
from histovote.model.integrity import seal, self_test_tiles
from histovote.registry import Registry
from histovote.registry.disk import reading
from histovote.registry.graphs import external_tensors, read_graph
from histovote.registry.import_settings import PREPROCESSING, ImportSettings, Preprocessing, ScoreKind
from histovote.registry.version import Version, runtime_errors
from histovote.runtime.cpu import CpuGraph, Outputs
from histovote.runtime.graph_builder import GraphBuilder, attributes, rename, store_weights, stored_values, submessages

_AFTER_LAST_LAYER = {"Add", "Cast", "Flatten", "Identity", "LogSoftmax", "Reshape", "Sigmoid", "Softmax", "Squeeze"}


def import_onnx(registry: Registry, paths: Sequence[Path], name: str, settings: ImportSettings) -> Version:
    """Wrap each file, prove that it still answers as it did, and publish them as one model."""
    stems = [path.stem for path in paths]
    names = stems if len(set(stems)) == len(stems) else [f"{stem}-{n}" for n, stem in enumerate(stems, 1)]
    mpp = None if settings.mpp is None else check_mpp(settings.mpp)

    def fill(draft: Path, number: int) -> None:
        members, notes = [], {}
        for place, (member, path) in enumerate(zip(names, paths, strict=True), 1):
            file = f"member{place}.onnx"
            try:
                notes[member] = _write_member(path, draft / file, settings)
            except HistovoteError as error:
                raise type(error)(error.code, f"Can't import {path}. {error.message}") from error
            members.append(Member(name=member, graphs={"float32": Graph(file=file)}, description="Imported from ONNX"))
        sizes = {member: note["tile_size"] for member, note in notes.items()}
        if len(set(sizes.values())) > 1:
            raise UsageError("bad_tile_size", f"A model's members must take tiles of one size, not {sizes}.")
        card = Card(
            name=name,
            version=number,
            classes=list(settings.classes),
            tile_size=sizes[names[0]],
            mpp=mpp,
            members=members,
            recipe={"imported": notes},
        )
        seal(draft, card)

    return registry.add(name, fill)


def _write_member(path: Path, target: Path, settings: ImportSettings) -> dict[str, Any]:
    """Write the wrapped graph, and return what the card should remember of it."""
    network = OnnxNetwork.read(path, target, settings.tile_size, settings.preprocessing)
    tiles = self_test_tiles(network.tile_size)
    inner = {value.name: _last_layer_input(network.graph, value.name) for value in network.graph.outputs}
    found = network.run(tiles, sorted({name for name in inner.values() if name and name not in inner}))
    rows = {name: values.reshape(len(tiles), -1) for name, values in found.items()}
    output = _pick_output({name: rows[name].shape[1] for name in inner if name in rows}, settings)
    wanted = {name: rows[name] for name in (output, inner[output]) if name in rows}
    graph, (scores, *features), looped = network.wrap(tiles, wanted)
    kind, (width, *widths) = _kind(rows[output], settings.scores), (values.shape[1] for values in wanted.values())
    graph.output("probabilities", _add_probabilities(graph, scores, width, kind), ["N", max(2, width)])
    if features:
        graph.output("features", features[0], ["N", *widths])
    graph.write(target)
    return {
        "sha256": hash_file(path),
        "tile_size": network.tile_size,
        "layout": "NCHW" if network.channels_first else "NHWC",
        "preprocessing": asdict(network.preprocessing),
        "output": output,
        "scores": kind,
        "batch": network.batch if looped else None,
    }


def _add_probabilities(graph: GraphBuilder, scores: str, width: int, kind: ScoreKind) -> str:
    """One score stands for the second of two classes."""
    add = graph.add
    if width == 1:
        second = add("Sigmoid", scores) if kind == "logits" else add("Clip", scores, 0.0, 1.0)
        return add("Concat", add("Sub", [1.0], second), second, axis=1)
    if kind == "logits":
        return add("Softmax", scores, axis=1)
    # A half-precision or quantised softmax sums to 1 only roughly.
    return add("Div", scores, add("MatMul", scores, np.ones((width, 1))))


def _pick_output(widths: dict[str, int], settings: ImportSettings) -> str:
    count = len(settings.classes)
    fitting = [name for name, width in widths.items() if width == count or (width, count) == (1, 2)]
    fitting = [name for name in fitting if settings.output in (None, name)]
    if len(fitting) > 1:
        raise UsageError("bad_output", f"Its outputs {fitting} could each be the class scores. Name one with --output.")
    if not fitting:
        which = f"no output {settings.output!r}" if settings.output else "no output"
        raise UsageError("bad_output", f"It has {which} for {count} classes. Numbers for each tile: {widths}.")
    return fitting[0]


def _kind(scores: Floats, asked: ScoreKind | None) -> ScoreKind:
    in_range = bool(((scores >= 0) & (scores <= 1.001)).all())
    single = scores.shape[1] == 1
    sum_to_one = in_range and not single and np.allclose(scores.sum(1), 1, atol=0.02)
    if asked == "probabilities" and not (sum_to_one or (single and in_range)):
        raise UsageError("bad_scores", "Its scores are not probabilities that sum to 1. Are they --scores logits?")
    if asked == "logits" and sum_to_one:
        raise UsageError("bad_scores", "Its scores sum to 1, so they are probabilities, not logits.")
    if asked is None and in_range and not sum_to_one:
        raise UsageError("bad_scores", "Its scores lie in 0..1. Say what they are: --scores logits|probabilities.")
    return asked or ("probabilities" if sum_to_one else "logits")


def _last_layer_input(graph: GraphBuilder, output: str) -> str | None:
    """What the last dense layer before an output reads: the features."""
    makers = {name: node for node in graph.nodes if node.op_type != "Constant" for name in node.output}
    node = makers.get(output)
    while node and node.op_type in _AFTER_LAST_LAYER:
        sources = [makers[name] for name in node.input[: 2 if node.op_type == "Add" else 1] if name in makers]
        node = sources[0] if len(sources) == 1 else None
    if node is None or node.op_type not in ("Gemm", "MatMul") or node.input[0] not in makers:
        return None
    return None if attributes(node).get("transA") else str(node.input[0])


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
