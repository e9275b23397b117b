"""Chooses a device and each member's precision, and runs the members."""

import logging
from collections.abc import Sequence
from pathlib import Path

from histovote.arrays import Pixels
from histovote.errors import DeviceError, ModelError, UsageError
from histovote.model.card import Card
from histovote.names import DEVICES, Device, DeviceChoice, Precision
from histovote.runtime.cpu import CpuGraph, CpuMembers, Outputs
from histovote.runtime.cuda import CudaMembers
from histovote.runtime.devices import why_no_gpu, why_no_libraries

log = logging.getLogger(__name__)

FAST_PRECISION: dict[Device, Precision] = {"cpu": "int8", "cuda": "float16"}


def served_precisions(card: Card, device: Device) -> list[Precision]:
    """For each member, the device's fast precision if it passed its gate, else float32."""
    fast = FAST_PRECISION[device]
    return [fast if fast in member.graphs else "float32" for member in card.members]


def served_files(folder: Path, card: Card, device: Device) -> list[Path]:
    precisions = served_precisions(card, device)
    return [folder / member.graphs[each].file for member, each in zip(card.members, precisions, strict=True)]


def run_graph(path: Path, tiles: Pixels) -> Outputs:
    """Every output of one ONNX file, computed on the CPU."""
    return CpuGraph(path).run(tiles)


class Engine:
    """The members of one version, loaded on one device. Any thread may call it."""

    def __init__(self, folder: Path, card: Card, device: DeviceChoice = "auto") -> None:
        if device not in DEVICES:
            raise UsageError("bad_device", f"No device is called {device!r}. Use: {', '.join(DEVICES)}.")
        on_gpu = None if device == "cpu" else _try_gpu(folder, card, required=device == "cuda")
        self._members: CpuMembers | CudaMembers | None
        self._members = on_gpu or CpuMembers(served_files(folder, card, "cpu"), card.tile_size)
        self.device: Device = "cuda" if on_gpu else "cpu"
        self.precisions = served_precisions(card, self.device)

    def run(
        self,
        tiles: Pixels,
        members: Sequence[int] | None = None,
        outputs: Sequence[str] = ("probabilities", "features"),
    ) -> list[Outputs]:
        """Those of `outputs` that each of `members` has (default: every member), for any number of tiles."""
        chosen = range(len(self.precisions)) if members is None else members
        return self._loaded().run(tiles, chosen, outputs) if len(chosen) else []

    def warm(self) -> None:
        """Pay the costs of the first runs now."""
        self._loaded().warm()

    def close(self) -> None:
        """Free the members' memory."""
        members, self._members = self._members, None
        if members:
            members.close()

    def _loaded(self) -> CpuMembers | CudaMembers:
        if (members := self._members) is None:
            raise ModelError("model_closed", "This model has been closed. Load it again.")
        return members


def _try_gpu(folder: Path, card: Card, *, required: bool) -> CudaMembers | None:
    """The members on the GPU, once each has run there."""
    problem = why_no_gpu() or why_no_libraries()
    if problem is None:
        try:
            return CudaMembers(served_files(folder, card, "cuda"), card.tile_size)
        except DeviceError as error:
            problem = str(error.__cause__)
    if required:
        raise DeviceError("no_gpu", f"Can't use the GPU: {problem}. To run without it, choose the device cpu or auto.")
    if why_no_gpu() is None:
        log.warning("Running on the CPU, since the GPU can't be used: %s.", problem)
    return None
