"""Run graphs on an NVIDIA GPU.

A new batch size makes cuDNN plan every convolution again, so tiles run in batches of a few fixed sizes. A small network
has a session for each size, and replays its kernels as one CUDA graph. A large one has a single session, since each
holds a copy of the weights. A model's networks share one uint8 upload, and each runs on a stream of its own.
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
from functools import cache, cached_property
from itertools import count
from typing import Any, TypeVar

import numpy as np
import onnxruntime
from onnxruntime import OrtValue

from histovote.arrays import Pixels
from histovote.errors import DeviceError, ModelError
from histovote.names import Device
from histovote.runtime.cpu import USUAL, CpuGraph, Outputs
from histovote.runtime.graph_file import GraphFile, session_options
from histovote.runtime.tables import join

log = logging.getLogger(__name__)

Answer = TypeVar("Answer")

PROVIDER = "CUDAExecutionProvider"
MEMORY = "cuda"

BATCH_SIZES = (4, 32, 128)
CAPTURE = True
CHANNELS_LAST = True
"""The layout that tensor cores read. `benchmarks/cuda.py` compares these choices."""

LARGE_BYTES = 40_000_000
"""A network whose files pass this is large."""

_MAIN_OUTPUTS = ("probabilities", "embedding")
_NO_PROVIDER = "ONNX Runtime could not start its CUDA provider"
_NO_LIBRARY = (_NO_PROVIDER, "CUDA Provider not available", "cuDNN is unavailable")

# ONNX Runtime keeps a CUDA graph for the thread that captured it, and a capture fails if any other thread uses CUDA
# meanwhile. So one thread does all the GPU's work, for every model in the process.
_gpu_thread = ThreadPoolExecutor(1, thread_name_prefix="histovote-cuda")


@cache
def why_no_gpu() -> str | None:
    """What rules a GPU out, or None. It asks the driver, since the runtime lists CUDA even where there is none."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed (a container needs --gpus all)"
    gpus = ctypes.c_int(0)
    if (status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(gpus))) or not gpus.value:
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


def plan_batches(tiles: int, sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The start and size of each run. Two runs of a smaller size cost less than one mostly of padding."""
    start = 0
    while start < tiles:
        size = next((size for size in sizes if tiles - start <= 2 * size), sizes[-1])
        yield start, size
        start += size


@dataclass(frozen=True)
class _Binding:
    """A session, bound to buffers that never move: one batch of tiles, and the outputs that were asked for."""

    session: onnxruntime.InferenceSession
    io: onnxruntime.IOBinding
    outputs: dict[str, OrtValue]
    options: onnxruntime.RunOptions


class _Network:
    """One graph's sessions and bindings."""

    def __init__(self, graph: GraphFile, tile_size: int) -> None:
        self._graph, self._tile_size = graph, tile_size
        self._large = graph.size() > LARGE_BYTES
        # One session can't safely replay graphs of several sizes: a larger batch frees buffers that a smaller one used.
        self.capture = CAPTURE and not self._large
        self._sessions: dict[int | None, onnxruntime.InferenceSession] = {}
        self._bindings: dict[int, dict[tuple[str, ...], _Binding]] = {}
        self._graph_ids = count(1)

    def bound(self, tiles: OrtValue, outputs: Sequence[str]) -> _Binding:
        """The binding for this buffer of tiles, and for those of `outputs` that the graph has."""
        size = tiles.shape()[0]
        try:
            return self._bound(self._session(None if self._large else size), tiles, outputs)
        except ModelError:
            raise
        except Exception as error:
            if not self.capture:
                raise RuntimeError(f"{self._graph.name}: {str(error).strip().rstrip('.')}") from error
            # Such as a graph with an operator that runs only on the CPU.
            log.info("%s runs without a CUDA graph: %s", self._graph.name, error)
        self.capture = False
        self.drop(size)
        return self.bound(tiles, outputs)

    def drop(self, size: int) -> None:
        self._bindings.pop(size, None)
        self._sessions.pop(size, None)

    def _session(self, size: int | None) -> onnxruntime.InferenceSession:
        if size not in self._sessions:
            options = session_options()
            if size:
                options.add_free_dimension_override_by_name("N", size)
            settings = {
                "enable_cuda_graph": int(self.capture),
                "prefer_nhwc": int(CHANNELS_LAST),
                # The exhaustive search adds seconds to start-up, for under a tenth more speed.
                "cudnn_conv_algo_search": "HEURISTIC",
                "arena_extend_strategy": "kSameAsRequested",
            }
            session = self._graph.session(options, [(PROVIDER, settings)])
            if PROVIDER not in session.get_providers():
                raise RuntimeError(_NO_PROVIDER)
            self._sessions[size] = session
        return self._sessions[size]

    def _bound(self, session: onnxruntime.InferenceSession, tiles: OrtValue, outputs: Sequence[str]) -> _Binding:
        declared = {output.name: output for output in session.get_outputs() if output.name in outputs}
        if (names := tuple(declared)) in (bindings := self._bindings.setdefault(tiles.shape()[0], {})):
            return bindings[names]
        binding = _Binding(session, session.io_binding(), {}, onnxruntime.RunOptions())
        binding.io.bind_ortvalue_input("tiles", tiles)
        for name, output in declared.items():
            is_fixed = len(output.shape) > 1 and all(isinstance(length, int) for length in output.shape[1:])
            shape = [tiles.shape()[0], *(output if is_fixed else self._one_tile[name]).shape[1:]]
            binding.outputs[name] = OrtValue.ortvalue_from_shape_and_type(shape, np.float32, MEMORY, 0)
            binding.io.bind_ortvalue_output(name, binding.outputs[name])
        binding.options.add_run_config_entry("gpu_graph_id", str(next(self._graph_ids)))
        if names:  # The first run plans the convolutions and captures the graph. Later ones are only started.
            session.run_with_iobinding(binding.io, binding.options)
        binding.options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        return bindings.setdefault(names, binding)

    @cached_property
    def _one_tile(self) -> Outputs:
        """A run on the CPU, which shows the shapes that the graph leaves open."""
        return CpuGraph(self._graph).run(np.zeros((1, self._tile_size, self._tile_size, 3), np.uint8))


class CudaEngine:
    """The Engine for the first visible GPU. Raises DeviceError whenever CUDA fails: it never falls back."""

    device: Device = "cuda"

    def __init__(self, graphs: Sequence[GraphFile], tile_size: int) -> None:
        self._tile_size, self._sizes = tile_size, list(BATCH_SIZES)
        self.networks = [_Network(graph, tile_size) for graph in graphs]
        self._tiles: dict[int, OrtValue] = {}
        for held in (self.networks, self._tiles):
            weakref.finalize(self, _gpu_thread.submit, held.clear).atexit = False
        _on_gpu_thread(load_libraries)
        _on_gpu_thread(self._bind, self._sizes[0], range(len(graphs)), _MAIN_OUTPUTS)

    def run(self, tiles: Pixels, graphs: Sequence[int] | None = None, outputs: Sequence[str] = USUAL) -> list[Outputs]:
        runs = _on_gpu_thread(self._run, tiles, range(len(self.networks)) if graphs is None else graphs, outputs)
        return [join(parts) for parts in zip(*runs, strict=True)]

    def warm(self) -> None:
        for size in list(self._sizes):
            _on_gpu_thread(self._bind, size, range(len(self.networks)), _MAIN_OUTPUTS)

    def _bind(self, size: int, graphs: Sequence[int], outputs: Sequence[str]) -> list[_Binding] | None:
        """None for a batch size that a small GPU has no room for. That size is given up."""
        if size not in self._sizes:
            return None
        try:
            if size not in self._tiles:
                blank = np.zeros((size, self._tile_size, self._tile_size, 3), np.uint8)
                self._tiles[size] = OrtValue.ortvalue_from_numpy(blank, MEMORY, 0)
            return [self.networks[number].bound(self._tiles[size], outputs) for number in graphs]
        except Exception as error:
            if size == self._sizes[0]:
                raise
            log.warning("The GPU can't run batches of %d tiles, so it runs smaller ones: %s", size, error)
        while self._sizes[-1] >= size:
            self._tiles.pop(dropped := self._sizes.pop(), None)
            for network in self.networks:
                network.drop(dropped)
        return None

    def _run(self, tiles: Pixels, graphs: Sequence[int], outputs: Sequence[str]) -> list[list[Outputs]]:
        runs = []
        for start, size in plan_batches(max(len(tiles), 1), self._sizes):
            if (bindings := self._bind(size, graphs, outputs)) is None:
                return self._run(tiles, graphs, outputs)
            runs.append(_run_batch(tiles[start : start + size], self._tiles[size], bindings))
        return runs


def _run_batch(tiles: Pixels, buffer: OrtValue, bindings: Sequence[_Binding]) -> list[Outputs]:
    spare = buffer.shape()[0] - len(tiles)
    padded = np.concatenate([tiles, np.zeros((spare, *tiles.shape[1:]), np.uint8)]) if spare else tiles
    buffer.update_inplace(np.ascontiguousarray(padded))
    if wanted := [binding for binding in bindings if binding.outputs]:
        wanted[0].io.synchronize_inputs()
    for binding in reversed(wanted):
        binding.session.run_with_iobinding(binding.io, binding.options)
    for binding in wanted:
        binding.io.synchronize_outputs()
    return [{name: out.numpy()[: len(tiles)].copy() for name, out in each.outputs.items()} for each in bindings]


def _on_gpu_thread(function: Callable[..., Answer], *arguments: Any) -> Answer:
    try:
        return _gpu_thread.submit(function, *arguments).result()
    except ModelError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class.
        lacks_library = any(sign in str(error) for sign in _NO_LIBRARY)
        advice = ". If its libraries are missing, install histovote[cuda]" if lacks_library else ""
        raise DeviceError("gpu_failed", f"CUDA failed: {error}{advice}") from error
