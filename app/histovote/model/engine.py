"""Run a model's members on tiles."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from histovote.arrays import Floats, Pixels
from histovote.errors import DeviceError
from histovote.model.card import Card
from histovote.model.threads import spread
from histovote.names import Device, DeviceChoice, Precision

Outputs = dict[str, Floats]


def _open(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _run(session: onnxruntime.InferenceSession, tiles: Pixels, outputs: Sequence[str] | None) -> Outputs:
    names = [output.name for output in session.get_outputs() if outputs is None or output.name in outputs]
    batch = tiles if len(tiles) else np.zeros((1, *tiles.shape[1:]), np.uint8)
    parts = spread(lambda start: session.run(names, {"tiles": batch[start : start + 4]}), range(0, len(batch), 4))
    return {name: np.concatenate([part[index] for part in parts])[: len(tiles)] for index, name in enumerate(names)}


def run_graph(path: Path, tiles: Pixels) -> Outputs:
    """Every output of one ONNX file, computed on the CPU."""
    return _run(_open(path), tiles, None)


class Engine:
    """The members of one version, loaded on one device. Any thread may call it."""

    def __init__(self, folder: Path, card: Card, device: DeviceChoice = "auto") -> None:
        if device == "cuda":
            raise DeviceError("no_gpu", "CUDA doesn't work here")
        self.device: Device = "cpu"
        self.precisions: list[Precision] = ["int8" if "int8" in m.graphs else "float32" for m in card.members]
        self._tile_size = card.tile_size
        self._sessions = [_open(folder / m.graphs[p].file) for m, p in zip(card.members, self.precisions, strict=True)]

    def run(
        self,
        tiles: Pixels,
        members: Sequence[int] | None = None,
        outputs: Sequence[str] = ("probabilities", "features"),
    ) -> list[Outputs]:
        """The `outputs` that each of `members` has (default: all members), for any number of tiles."""
        chosen = range(len(self._sessions)) if members is None else members
        return spread(lambda index: _run(self._sessions[index], tiles, outputs), chosen)

    def warm(self) -> None:
        """Pay the first run's costs now."""
        self.run(np.zeros((4, self._tile_size, self._tile_size, 3), np.uint8))

    def close(self) -> None:
        """Free the members' memory."""
        self._sessions = []
