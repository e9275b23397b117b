"""Names for the array types that cross module borders."""

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
"""RGB: one image `[H,W,3]`, or tiles `[N,H,W,3]`."""

Floats = NDArray[np.float32]
Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]
