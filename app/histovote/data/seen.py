"""Which tiles a model has seen, as 8-byte hashes in its version's folder. No pixel or name can be read from them."""

from pathlib import Path

import numpy as np

from histovote.arrays import Flags
from histovote.data.tile_store import Keys
from histovote.files import replacing, writing

SEEN_FILE = "seen.npy"


def write_seen_keys(folder: Path, keys: Keys) -> None:
    """Record that the tiles with these `exact_keys` trained or tuned the model in `folder`, beside earlier ones."""
    keys = np.union1d(_read(folder), keys)
    with writing(folder), replacing(folder / SEEN_FILE) as draft, draft.open("wb") as file:
        np.save(file, keys)


def were_seen(folder: Path, keys: Keys) -> Flags:
    """Which of these tiles the model saw, as they are, flipped or quarter-turned."""
    return np.isin(keys, _read(folder))


def _read(folder: Path) -> Keys:
    path = folder / SEEN_FILE
    return np.asarray(np.load(path) if path.exists() else [], np.uint64)
