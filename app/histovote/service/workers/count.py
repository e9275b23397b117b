"""How many workers suit a model on this machine."""

import math
import sys
import time

import numpy as np

from histovote.model.model import Model
from histovote.runtime.threads import cpu_budget

SUPPORTED = sys.platform == "linux"

_WORKER_TILES_PER_SECOND = 1000
"""What one process can be trusted to decode and answer, with one tile a request on an older core."""
_GPU_TILES = 128
_TIMING_SECONDS = 0.05


def default_workers(model: Model) -> int:
    """Enough to keep up with the model's networks, which are timed here, and no more than one for each core."""
    if not SUPPORTED or cpu_budget() == 1:
        return 1
    side = model.card.tile_size
    tiles = np.zeros((_GPU_TILES if model.device == "cuda" else cpu_budget(), side, side, 3), np.uint8)
    quickest, end = math.inf, time.perf_counter() + _TIMING_SECONDS
    while (start := time.perf_counter()) < end or quickest == math.inf:
        model.engine.run(tiles, outputs=["probabilities"])
        quickest = min(quickest, time.perf_counter() - start)
    return min(cpu_budget(), math.ceil(len(tiles) / quickest / _WORKER_TILES_PER_SECOND))
