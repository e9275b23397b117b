"""The Engine protocol, and the choice between its two devices."""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar
from weakref import WeakValueDictionary

from histovote.arrays import Pixels
from histovote.errors import DeviceError, UsageError
from histovote.names import DEVICES, Device, DeviceChoice
from histovote.runtime.cpu import USUAL, CpuEngine, Outputs
from histovote.runtime.cuda import CudaEngine, why_no_gpu
from histovote.runtime.graph_file import GraphFile

log = logging.getLogger(__name__)

Loaded = TypeVar("Loaded")


class Engine(Protocol):
    """Graphs that take the same tiles, loaded on one device. Any thread may call it. It is freed with its last user."""

    device: Device

    def run(self, tiles: Pixels, graphs: Sequence[int] | None = None, outputs: Sequence[str] = USUAL) -> list[Outputs]:
        """Those of `outputs` that each of `graphs` has (default: every graph), for any number of tiles."""

    def warm(self) -> None:
        """Pay the costs of the first runs now."""


_shared: WeakValueDictionary[object, Engine] = WeakValueDictionary()
_sharing = threading.Lock()


def load_engine(graphs: Sequence[GraphFile], tile_size: int, device: Device) -> Engine:
    return CudaEngine(graphs, tile_size) if device == "cuda" else CpuEngine(graphs, tile_size)


def shared_engine(graph: GraphFile, tile_size: int, device: Device) -> Engine:
    """An engine for one graph, such as an encoder's. All who ask for the same bytes get the same one."""
    key = graph.content_key() or object(), tile_size, device
    with _sharing:
        if (engine := _shared.get(key)) is None:
            engine = _shared[key] = load_engine([graph], tile_size, device)
        return engine


def on_device(load: Callable[[Device], Loaded], choice: DeviceChoice) -> Loaded:
    """`load` for the device that was chosen. `auto` takes the GPU if loading there, which runs each graph, works."""
    if choice not in DEVICES:
        raise UsageError("bad_device", f"No device is called {choice!r}. Use: {', '.join(DEVICES)}.")
    if choice == "cpu":
        return load("cpu")
    if (problem := why_no_gpu()) is None:
        try:
            return load("cuda")
        except DeviceError as error:
            problem = error.message.removeprefix("CUDA failed: ")
    if choice == "cuda":
        raise DeviceError("no_gpu", f"Can't use the GPU: {problem}. To run without it, choose the device cpu or auto.")
    if why_no_gpu() is None:
        log.warning("Running on the CPU, since the GPU can't be used: %s.", problem)
    return load("cpu")
