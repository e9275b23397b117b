"""Run graphs on the CPU.

Every session is single-threaded, and the shared pool takes (member, chunk) tasks. Nothing spins, a core keeps one
chunk's activations in its own cache, and the members of a lone tile run side by side.
"""

import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from histovote.arrays import Floats, Pixels
from histovote.names import Device
from histovote.runtime.graph_file import GraphFile, session_options
from histovote.runtime.tables import join, take
from histovote.runtime.threads import cpu_budget, in_pool, parallel_map

Outputs = dict[str, Floats]

USUAL = ("probabilities", "features")
"""The outputs that an engine gives unless it is asked for others."""

CHUNK_PIXELS = 100_000
"""The most pixels in one run: 4 tiles of 150 px. This also bounds the memory that a session's arena keeps."""

QUICK_SECONDS = 0.0005
"""Work shorter than this is not divided, since waking another thread would take longer."""


class CpuGraph:
    """One ONNX graph, loaded on the CPU."""

    def __init__(self, graph: GraphFile | Path | bytes) -> None:
        options, providers = session_options(), ["CPUExecutionProvider"]
        if isinstance(graph, bytes):
            self.session = onnxruntime.InferenceSession(graph, options, providers)
        else:
            self.session = (GraphFile.at(graph) if isinstance(graph, Path) else graph).session(options, providers)
        self.inputs: list[str] = [each.name for each in self.session.get_inputs()]
        self.optional_inputs: list[str] = [each.name for each in self.session.get_overridable_initializers()]
        self.outputs: list[str] = [each.name for each in self.session.get_outputs()]
        self.seconds_per_tile = math.inf
        """The least that any run has taken."""

    def run(self, tiles: Pixels) -> Outputs:
        """Every output, for any number of tiles."""
        return run_graphs([self], tiles, self.outputs)[0]

    def run_chunk(self, tiles: Pixels, outputs: Sequence[str]) -> Outputs:
        """Those of `outputs` that the graph has, in one run on this thread."""
        started = time.perf_counter()
        if found := self.feed({"tiles": tiles}, outputs):
            self.seconds_per_tile = min(self.seconds_per_tile, (time.perf_counter() - started) / len(tiles))
        return found

    def feed(self, values: Mapping[str, Floats | Pixels], outputs: Sequence[str]) -> Outputs:
        """Those of `outputs` that the graph has, in one run on those of `values` that it takes."""
        names = [name for name in outputs if name in self.outputs]
        inputs = {name: values[name] for name in (*self.inputs, *self.optional_inputs) if name in values}
        return dict(zip(names, self.session.run(names, inputs), strict=True)) if names else {}


def run_graphs(graphs: Sequence[CpuGraph], tiles: Pixels, outputs: Sequence[str]) -> list[Outputs]:
    """Those of `outputs` that each graph has. The last, which should be the slowest, starts first."""
    if not len(tiles):  # No tiles still have outputs of a known width.
        return [take(each, slice(0)) for each in run_graphs(graphs, np.zeros((1, *tiles.shape[1:]), np.uint8), outputs)]
    batch = np.ascontiguousarray(tiles)
    if len(batch) * sum(graph.seconds_per_tile for graph in graphs) < QUICK_SECONDS:
        return [graph.run_chunk(batch, outputs) for graph in graphs]
    # A batch on the pool is one core's share already, and a run of one tile costs up to a tenth more for each.
    share = len(batch) if in_pool() else len(batch) // cpu_budget()
    size = max(1, min(CHUNK_PIXELS // (batch.shape[1] * batch.shape[2]), share))
    starts = range(0, len(batch), size)
    tasks = [(graph, batch[start : start + size]) for graph in reversed(graphs) for start in starts]
    chunks = parallel_map(lambda task: task[0].run_chunk(task[1], outputs), tasks)
    return [join(chunks[first : first + len(starts)]) for first in reversed(range(0, len(chunks), len(starts)))]


class CpuEngine:
    """The Engine for the CPU. Give it the cheapest graph first."""

    device: Device = "cpu"

    def __init__(self, graphs: Sequence[GraphFile], tile_size: int) -> None:
        self._graphs = [CpuGraph(graph) for graph in graphs]
        self._tile_size = tile_size

    def run(self, tiles: Pixels, graphs: Sequence[int] | None = None, outputs: Sequence[str] = USUAL) -> list[Outputs]:
        return run_graphs(self._graphs if graphs is None else [self._graphs[n] for n in graphs], tiles, outputs)

    def warm(self) -> None:
        blank = np.zeros((cpu_budget(), self._tile_size, self._tile_size, 3), np.uint8)
        run_graphs(self._graphs, blank, [graph.outputs[0] for graph in self._graphs])
