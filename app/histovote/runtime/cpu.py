"""Run graphs on the CPU.

Every session is single-threaded, and the shared pool takes (member, chunk) tasks. Nothing spins, a core keeps one
chunk's activations in its own cache, and the members of a lone tile run side by side.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from histovote.arrays import Floats, Pixels
from histovote.runtime.threads import cpu_budget, spread

Outputs = dict[str, Floats]

CHUNK_PIXELS = 100_000
"""The most pixels in one run: 4 tiles of 150 px. This also bounds the memory that a session's arena keeps."""


def session_options() -> onnxruntime.SessionOptions:
    """What sessions share on any device: no thread pool of their own, and no log, since errors are raised too."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return options


class CpuGraph:
    """One ONNX file, or its bytes, loaded on the CPU."""

    def __init__(self, graph: Path | bytes) -> None:
        self.session = onnxruntime.InferenceSession(graph, session_options(), ["CPUExecutionProvider"])
        self.outputs: list[str] = [output.name for output in self.session.get_outputs()]

    def run(self, tiles: Pixels) -> Outputs:
        """Every output, for any number of tiles."""
        return run_graphs([self], tiles, self.outputs)[0]


def run_graphs(graphs: Sequence[CpuGraph], tiles: Pixels, outputs: Sequence[str]) -> list[Outputs]:
    """Those of `outputs` that each graph has. The last, which should be the slowest, starts first."""
    # No tiles still have outputs of a known width.
    batch = np.ascontiguousarray(tiles) if len(tiles) else np.zeros((1, *tiles.shape[1:]), np.uint8)
    size = max(1, min(CHUNK_PIXELS // (batch.shape[1] * batch.shape[2]), len(batch) // cpu_budget()))
    starts = range(0, len(batch), size)
    names = [[name for name in outputs if name in graph.outputs] for graph in graphs]

    def run_chunk(task: tuple[int, int]) -> list[Floats]:
        index, start = task
        answer: list[Floats] = graphs[index].session.run(names[index], {"tiles": batch[start : start + size]})
        return answer

    tasks = [(index, start) for index in reversed(range(len(graphs))) if names[index] for start in starts]
    chunks = dict(zip(tasks, spread(run_chunk, tasks), strict=True))
    return [
        {
            name: np.concatenate([chunks[index, start][column] for start in starts])[: len(tiles)]
            for column, name in enumerate(names[index])
        }
        for index in range(len(graphs))
    ]


class CpuMembers:
    """A model's members on the CPU, the cheapest first."""

    def __init__(self, paths: Sequence[Path], tile_size: int) -> None:
        self._graphs = [CpuGraph(path) for path in paths]
        self._tile_size = tile_size

    def run(self, tiles: Pixels, members: Sequence[int], outputs: Sequence[str]) -> list[Outputs]:
        return run_graphs([self._graphs[index] for index in members], tiles, outputs)

    def warm(self) -> None:
        blank = np.zeros((cpu_budget(), self._tile_size, self._tile_size, 3), np.uint8)
        run_graphs(self._graphs, blank, ["probabilities"])

    def close(self) -> None:
        self._graphs = []
