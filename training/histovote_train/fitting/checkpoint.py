"""Saves variables with the history that led to them, in one file that is whole or absent."""

import json
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from histovote.files import replacing

History = list[dict[str, float]]
"""For each epoch: `epoch`, `loss`, `accuracy`, `val_loss` and `val_accuracy`."""


def save(path: Path, variables: Sequence[keras.Variable], history: History) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    values = {str(place): np.array(variable.numpy(), order="C") for place, variable in enumerate(variables)}
    with replacing(path) as part:
        save_file(values, part, {"history": json.dumps(history)})


def restore(path: Path, variables: Sequence[keras.Variable]) -> History:
    with safe_open(path, framework="numpy") as file:
        for place, variable in enumerate(variables):
            variable.assign(file.get_tensor(str(place)))
        history: History = json.loads(file.metadata()["history"])
    return history
