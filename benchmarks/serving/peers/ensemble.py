"""What a peer's user would write round the members: decode with Pillow, run each session, fuse by product.

The scripts in this folder run in their own environments, without histovote. PEER holds their settings, as JSON.
"""

import io
import json
import os

import numpy as np
import onnxruntime
from PIL import Image

SETTINGS = json.loads(os.environ["PEER"])
PORT, CORES, CLASSES, SIDE = (SETTINGS[key] for key in ("port", "cores", "classes", "tile_size"))
BATCH = 8


def decode(data):
    """An image's tiles: itself, or a grid over a larger one."""
    pixels = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
    rows, cols = pixels.shape[0] // SIDE, pixels.shape[1] // SIDE
    grid = pixels[: rows * SIDE, : cols * SIDE].reshape(rows, SIDE, cols, SIDE, 3)
    return grid.swapaxes(1, 2).reshape(-1, SIDE, SIDE, 3)


class Ensemble:
    def __init__(self, threads):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # ONNX Runtime's tuning guide: idle pools of several sessions would otherwise spin on the same cores.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.sessions = [onnxruntime.InferenceSession(file, options) for file in SETTINGS["files"]]

    def probabilities(self, images):
        """`[images,C]`, from each image's tiles."""
        tiles = np.concatenate(images)
        batches = [{"tiles": tiles[start : start + BATCH]} for start in range(0, len(tiles), BATCH)]
        members = [
            np.concatenate([each.run(["probabilities"], batch)[0] for batch in batches]) for each in self.sessions
        ]
        fused = np.prod(np.maximum(members, 1e-7), axis=0)
        fused /= fused.sum(axis=1, keepdims=True)
        return np.stack([part.mean(axis=0) for part in np.split(fused, np.cumsum([len(x) for x in images])[:-1])])


def describe(probabilities):
    rows = [dict(zip(CLASSES, row, strict=True)) for row in probabilities.tolist()]
    return {"results": [{"label": max(row, key=row.get), "probabilities": row} for row in rows]}
