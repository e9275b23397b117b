"""One tile, and ways to save it as users' tools do."""

import io
import struct
import zlib

import numpy as np
import tifffile
from PIL import Image

from tests.synthetic import make_tile

TILE = make_tile("tumor", (48, 64))
DEEP = TILE.astype(np.uint16) * 257
PLANES = np.ascontiguousarray(TILE.transpose(2, 0, 1))


def pillow(kind, image=TILE, **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, kind, **options)
    return file.getvalue()


def tiff(samples=TILE, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, samples, **options)
    return file.getvalue()


def pages(*parts, **file_options):
    """A TIFF from pairs of samples and options."""
    file = io.BytesIO()
    with tifffile.TiffWriter(file, **file_options) as writer:
        for samples, options in parts:
            writer.write(samples, **options)
    return file.getvalue()


def ome(samples=PLANES, axes="CYX", **metadata):
    photometric = "rgb" if "S" in axes else "minisblack"
    return tiff(samples, ome=True, photometric=photometric, metadata={"axes": axes, **metadata})


def imagej(samples=PLANES, axes="CYX", resolution=None, **metadata):
    return tiff(samples, imagej=True, resolution=resolution, metadata={"axes": axes, **metadata})


def retag(data, **values):
    file = io.BytesIO(data)
    with tifffile.TiffFile(file) as opened:
        for name, value in values.items():
            opened.pages.first.tags[name].overwrite(value)
    return file.getvalue()


def png_claiming(height, width):
    data = pillow("PNG")
    chunk = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:]


def with_alpha(samples, alpha):
    return np.dstack([samples, np.broadcast_to(alpha, samples.shape[:2]).astype(samples.dtype)])


def gap(first, second):
    """The mean difference, in grey levels."""
    return np.abs(first.astype(int) - second).mean()
