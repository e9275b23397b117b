"""Writes a member's graphs, with one weights file that they share."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import TensorProto

from histovote_train.export.draft import Array, Draft
from histovote_train.weight_files import ALIGNMENT, external_tensor

_LARGE = 256
"""Constants with fewer values than this stay inside their graph, at full precision."""


def round_weights(source: Draft) -> Draft:
    """With its kernels rounded to float16, which `write_graphs` stores in half the space."""
    with np.errstate(over="ignore"):
        rounded = {
            name: value.astype(np.float16).astype(np.float32)
            for name, value in source.constants.items()
            if value.dtype == np.float32 and value.size >= _LARGE and value.ndim > 1
        }
    return replace(source, constants=source.constants | rounded)


def write_graphs(drafts: dict[Path, Draft], weights_path: Path) -> None:
    """Write each draft to its path, in `weights_path`'s folder. No value changes, and equal tensors are stored once."""
    offsets: dict[bytes, int] = {}
    weights = bytearray()

    def store(name: str, value: Array) -> TensorProto:
        data = value.astype(value.dtype.newbyteorder("<")).tobytes()
        key = hashlib.sha256(data).digest()
        if key not in offsets:
            weights.extend(bytes(-len(weights) % ALIGNMENT))
            offsets[key] = len(weights)
            weights.extend(data)
        return external_tensor(name, value, weights_path.name, offsets[key])

    for path, source in drafts.items():
        draft, tensors = replace(source, nodes=[], constants={}), []
        for name, value in source.constants.items():
            if value.size < _LARGE:
                draft.constants[name] = value
            elif _fits_float16(value):
                tensors.append(store(f"{name}.stored", value.astype(np.float16)))
                draft.add("Cast", [tensors[-1].name], name, to=TensorProto.FLOAT)
            else:
                tensors.append(store(name, value))
        draft.nodes += source.nodes
        path.write_bytes(draft.model(tensors).SerializeToString())
    if weights:
        weights_path.write_bytes(weights)


def _fits_float16(value: Array) -> bool:
    with np.errstate(over="ignore"):
        return value.dtype == np.float32 and np.array_equal(value.astype(np.float16), value)
