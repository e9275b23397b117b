"""Restoring the contrast of a faded slide.

One pale tile can't show whether it is H&E, so a model may reject it. The slide as a whole can show that.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from histovote.arrays import Flags, Pixels, evenly
from histovote.slides.tiling import Tiling
from histovote.slides.tissue import Tissue

USUAL_CONTRAST = 170
"""How many levels less green than glass the darkest parts of a well-stained section have on the overview."""
MIN_GAIN, MAX_GAIN = 1.15, 6.0
MIN_REJECTED = 0.05
SAMPLE = 96


def restore_contrast(tiling: Tiling, rejects: Callable[[Pixels], Flags]) -> Tiling:
    """The tiling with a contrast gain, if its slide is pale H&E and the gain halves what the model rejects.

    That condition keeps fat as it is, and the slides of a model that was trained on pale ones.
    """
    if not len(tiling) or (gain := contrast_gain(tiling.tissue)) < MIN_GAIN:
        return tiling
    restored, rows = replace(tiling, contrast_gain=gain), evenly(len(tiling), SAMPLE)
    rejected = rejects(tiling.read(rows)).mean()
    return restored if rejected >= MIN_REJECTED and rejects(restored.read(rows)).mean() <= rejected / 2 else tiling


def contrast_gain(tissue: Tissue) -> float:
    """The gain that would give the tissue the usual contrast, or 1 if its colour is not that of H&E."""
    step = max(1, int((tissue.mask.sum() / 100_000) ** 0.5))
    pixels = tissue.overview[::step, ::step][tissue.mask[::step, ::step]]
    if not len(pixels):
        return 1.0
    absorbed = tissue.glass_colour - pixels
    red, green, blue = absorbed.mean(0)
    if green <= 1.1 * max(red, blue, 1):  # Both stains absorb green most.
        return 1.0
    return round(float(np.clip(USUAL_CONTRAST / np.percentile(absorbed[:, 1], 98), 1, MAX_GAIN)), 2)
