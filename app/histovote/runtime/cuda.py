"""Run graphs on an NVIDIA GPU.

A new batch size makes cuDNN plan every convolution again, so each member has a session for each of a few fixed sizes.
The members share one uint8 upload, and each replays its kernels as one CUDA graph, on a stream of its own.
"""

import contextlib
import ctypes
import io
import logging
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np
import onnxruntime
from onnxruntime import OrtValue

from histovote.arrays import Pixels
from histovote.errors import DeviceError, ModelError
from histovote.names import Device
from histovote.runtime.cpu import Outputs
from histovote.runtime.graph_file import GraphFile, session_options

log = logging.getLogger(__name__)

Answer = TypeVar("Answer")

PROVIDER = "CUDAExecutionProvider"
MEMORY = "cuda"

# ONNX Runtime keeps a CUDA graph for the thread that captured it, and a capture fails if any other thread uses CUDA
# meanwhile. So one thread does all the GPU's work, for every model in the process.
_gpu_thread = ThreadPoolExecutor(1, thread_name_prefix="histovote-cuda")


@dataclass(frozen=True)
class Tuning:
    """The choices that `benchmarks/cuda.py` compares."""

    sizes: tuple[int, ...] = (4, 32, 128)
    capture: bool = True
    """Replay CUDA graphs."""
    channels_last: bool = True
    """The layout that tensor cores read."""


@cache
def why_no_gpu() -> str | None:
    """What rules a GPU out, or None. It asks the driver, since the runtime lists CUDA even where there is none."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed (a container needs --gpus all)"
    count = ctypes.c_int(0)
    if (status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))) or not count.value:
        return f"the NVIDIA driver finds no usable GPU (CUDA status {status}; see nvidia-smi and CUDA_VISIBLE_DEVICES)"
    return None


@cache
def load_libraries() -> None:
    """Load the CUDA libraries, from pip's packages or the system. Only making a session shows whether they work."""
    if PROVIDER not in onnxruntime.get_available_providers():
        raise RuntimeError("this ONNX Runtime has no CUDA. Uninstall onnxruntime, then reinstall onnxruntime-gpu")
    # It prints, and that would end up among the results of `histovote predict`.
    with contextlib.redirect_stdout(io.StringIO()):
        onnxruntime.preload_dlls()


def plan_batches(count: int, sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The start and size of each run. Two runs of a smaller size cost less than one mostly of padding."""
    start = 0
    while start < count:
        size = next((size for size in sizes if count - start <= 2 * size), sizes[-1])
        yield start, size
        start += size


class _BoundGraph:
    """One member at one batch size, bound to buffers that never move."""

    def __init__(self, graph: GraphFile, tiles: OrtValue, tuning: Tuning, capture: bool) -> None:
        size = tiles.shape()[0]
        options = session_options()
        options.add_free_dimension_override_by_name("N", size)
        settings = {
            "enable_cuda_graph": int(capture),
            "prefer_nhwc": int(tuning.channels_last),
            # The exhaustive search adds seconds to start-up, for under a tenth more speed.
            "cudnn_conv_algo_search": "HEURISTIC",
            "arena_extend_strategy": "kSameAsRequested",
        }
        self.session = graph.session(options, [(PROVIDER, settings)])
        if PROVIDER not in self.session.get_providers():
            raise RuntimeError("ONNX Runtime could not start its CUDA provider")
        self.captured = capture
        self.binding = self.session.io_binding()
        self.binding.bind_ortvalue_input("tiles", tiles)
        self.outputs: dict[str, OrtValue] = {}
        for output in self.session.get_outputs():
            buffer = OrtValue.ortvalue_from_shape_and_type([size, *output.shape[1:]], np.float32, MEMORY, 0)
            self.outputs[output.name] = buffer
            self.binding.bind_ortvalue_output(output.name, buffer)
        # The first run plans the convolutions and captures the graph.
        self.session.run_with_iobinding(self.binding)


class _Batch:
    """Every member at one batch size."""

    def __init__(self, graphs: Sequence[GraphFile], shape: tuple[int, ...], tuning: Tuning) -> None:
        self.shape = shape
        self.tiles = OrtValue.ortvalue_from_numpy(np.zeros(shape, np.uint8), MEMORY, 0)
        self.graphs = [self._bind(graph, tuning) for graph in graphs]
        self.no_wait = onnxruntime.RunOptions()
        self.no_wait.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def _bind(self, graph: GraphFile, tuning: Tuning) -> _BoundGraph:
        if tuning.capture:
            try:
                return _BoundGraph(graph, self.tiles, tuning, capture=True)
            except Exception as error:  # Such as a graph with an operator that runs only on the CPU.
                log.info("%s runs without a CUDA graph: %s", graph.name, error)
        return _BoundGraph(graph, self.tiles, tuning, capture=False)

    def run(self, tiles: Pixels, members: Sequence[int], outputs: Sequence[str]) -> list[Outputs]:
        count = len(tiles)
        if count < self.shape[0]:
            tiles = np.concatenate([tiles, np.zeros((self.shape[0] - count, *self.shape[1:]), np.uint8)])
        graphs = [self.graphs[index] for index in members]
        self.tiles.update_inplace(np.ascontiguousarray(tiles))
        graphs[0].binding.synchronize_inputs()
        for graph in reversed(graphs):
            graph.session.run_with_iobinding(graph.binding, self.no_wait)
        for graph in graphs:
            graph.binding.synchronize_outputs()
        return [
            {name: graph.outputs[name].numpy()[:count].copy() for name in outputs if name in graph.outputs}
            for graph in graphs
        ]


class CudaEngine:
    """The Engine for the first visible GPU. Raises DeviceError whenever CUDA fails: it never falls back."""

    device: Device = "cuda"

    def __init__(self, graphs: Sequence[GraphFile], tile_size: int, tuning: Tuning | None = None) -> None:
        self._graphs, self._tile_size, self._tuning = graphs, tile_size, tuning or Tuning()
        self._sizes = list(self._tuning.sizes)
        self._batches: dict[int, _Batch] = {}
        weakref.finalize(self, _gpu_thread.submit, self._batches.clear).atexit = False
        _on_gpu_thread(self._start)

    @property
    def captured(self) -> dict[int, list[bool]]:
        """For each batch size that is loaded, which members replay a CUDA graph."""
        return {size: [graph.captured for graph in batch.graphs] for size, batch in self._batches.items()}

    def run(
        self,
        tiles: Pixels,
        graphs: Sequence[int] | None = None,
        outputs: Sequence[str] = ("probabilities", "features"),
    ) -> list[Outputs]:
        runs = _on_gpu_thread(self._run, tiles, range(len(self._graphs)) if graphs is None else graphs, outputs)
        return [
            {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
            for parts in zip(*runs, strict=True)
        ]

    def warm(self) -> None:
        for size in list(self._sizes):
            _on_gpu_thread(self._load, size)

    def _start(self) -> None:
        load_libraries()
        try:
            self._load(self._sizes[0])
        except ModelError:
            raise
        except Exception as error:
            raise RuntimeError(f"{error}. If its libraries are missing, install histovote[cuda]") from error

    def _load(self, size: int) -> bool:
        """Whether this batch size works. One that a small GPU has no room for is given up."""
        if size in self._sizes and size not in self._batches:
            try:
                self._batches[size] = _Batch(self._graphs, (size, self._tile_size, self._tile_size, 3), self._tuning)
            except Exception as error:
                if size == self._sizes[0]:
                    raise
                log.warning("The GPU can't run batches of %d tiles, so it runs smaller ones: %s", size, error)
                self._sizes = [smaller for smaller in self._sizes if smaller < size]
        return size in self._sizes

    def _run(self, tiles: Pixels, members: Sequence[int], outputs: Sequence[str]) -> list[list[Outputs]]:
        plan = list(plan_batches(max(len(tiles), 1), self._sizes))
        if not all(self._load(size) for _, size in plan):
            return self._run(tiles, members, outputs)
        return [self._batches[size].run(tiles[start : start + size], members, outputs) for start, size in plan]


def _on_gpu_thread(function: Callable[..., Answer], *arguments: Any) -> Answer:
    try:
        return _gpu_thread.submit(function, *arguments).result()
    except ModelError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise DeviceError("gpu_failed", f"CUDA failed: {error}") from error
