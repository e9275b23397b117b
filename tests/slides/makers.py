"""Slides and annotations for tests, and readers of the results."""

import csv
import json

import numpy as np
import tifffile
from PIL import Image

from tests.synthetic import TILE_SIZE, make_mosaic

TISSUES = ("tumor", "stroma", "lympho")
GLASS = 243

LEICA = """<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
<collection sizeX="{across}" sizeY="{down}"><image><pixels><dimension sizeX="{width}" sizeY="{height}" r="0" ifd="0"/>
</pixels><view sizeX="{wide}" sizeY="{tall}" offsetX="{left}" offsetY="{top}"/><scanSettings><illuminationSettings>
<numericalAperture>0.4</numericalAperture><illuminationSource>brightfield</illuminationSource></illuminationSettings>
<objectiveSettings><objective>20</objective></objectiveSettings></scanSettings></image></collection></scn>"""


def mosaic(rows=3, cols=4, margin=2, seed=0):
    """Tiles of tissue amid `margin` tiles of glass, at 0.5 mpp, and each one's class by its corner."""
    names = np.random.default_rng(seed).choice(TISSUES, (rows, cols)).tolist()
    edge = margin * TILE_SIZE
    pixels = np.pad(make_mosaic(names, seed=seed), ((edge, edge), (edge, edge), (0, 0)), constant_values=GLASS)
    return pixels, {(edge + x * TILE_SIZE, edge + y * TILE_SIZE): names[y][x] for y, x in np.ndindex(rows, cols)}


def enlarge(pixels, times):
    return pixels.repeat(times, 0).repeat(times, 1)


def reduce(pixels, times):
    return np.asarray(Image.fromarray(pixels).reduce(times))


def write_svs(path, pixels, mpp=0.5, levels=(), compression="zlib", **more):
    """An Aperio slide, lossless by default. `levels` are the downsamples beyond level 0."""
    path.parent.mkdir(parents=True, exist_ok=True)
    description = "Aperio Image Library\nsynthetic" + (f"|MPP = {mpp}" if mpp is not None else "")
    with tifffile.TiffWriter(path) as tiff:
        for times in (1, *levels):
            tiff.write(
                reduce(pixels, times),
                tile=(128, 128),
                compression=compression,
                description=description,
                metadata=None,
                **more,
            )
    return path


def write_tiff(path, pixels, mpp=0.5, levels=(), **layout):
    layout = {"photometric": "rgb", "metadata": None, "resolutionunit": "centimeter", **layout}
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(pixels, resolution=(1e4 / mpp,) * 2, **layout)
        for times in levels:
            tiff.write(reduce(pixels, times), subfiletype=1, **layout)
    return path


def write_ome(path, pixels, mpp=0.5, levels=(2,)):
    with tifffile.TiffWriter(path, ome=True) as tiff:
        scale = {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp}
        tiff.write(pixels, tile=(128, 128), photometric="rgb", subifds=len(levels), metadata=scale)
        for times in levels:
            tiff.write(reduce(pixels, times), tile=(128, 128), photometric="rgb", subfiletype=1)
    return path


def write_scn(path, pixels, origin):
    """A Leica slide at 0.5 mpp, whose scanned area starts at `origin`, with transparency all round."""
    height, width = pixels.shape[:2]
    pixel_counts = {"left": origin[0], "top": origin[1], "wide": width, "tall": height}
    pixel_counts |= {"across": 2 * origin[0] + width, "down": 2 * origin[1] + height}
    xml = LEICA.format(width=width, height=height, **{key: 500 * count for key, count in pixel_counts.items()})
    return write_tiff(path, pixels, tile=(128, 128), description=xml)


def ring(x, y, width, height):
    return [[x, y], [x + width, y], [x + width, y + height], [x, y + height], [x, y]]


def feature(*rings, label=None, **properties):
    if label:
        properties["classification"] = {"name": label, "color": [200, 0, 0]}
    geometry = {"type": "Polygon", "coordinates": list(rings)}
    return {"type": "Feature", "geometry": geometry, "properties": {"objectType": "annotation", **properties}}


def write_geojson(path, *features):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def labels_of(out, name):
    return {(int(row["minx"]), int(row["miny"])): row["label"] for row in read_csv(out / f"{name}.tiles.csv")}


def contents(folder):
    """A stored scan's bytes depend on the sizes of the batches, so only its presence counts."""
    return {
        str(path.relative_to(folder)): path.is_file() and path.suffix != ".scan" and path.read_bytes()
        for path in folder.rglob("*")
    }


def whole(slide, downsample=1):
    return slide.read((0, 0, *slide.size), tuple(round(side / downsample) for side in slide.size))


def write_images(path, *images, ome=True, tile=(128, 128)):
    """A TIFF of several images, each as (pixels, mpp or None, name)."""
    with tifffile.TiffWriter(path, ome=ome) as tiff:
        for pixels, mpp, name in images:
            if ome:
                layout = {"metadata": {"Name": name} | ({"PhysicalSizeX": mpp, "PhysicalSizeY": mpp} if mpp else {})}
            else:
                layout = {"metadata": None, "resolution": (1e4 / mpp,) * 2 if mpp else None, "resolutionunit": 3}
            tiff.write(pixels, tile=tile, photometric="rgb", **layout)
    return path


def write_levels(path, *levels, **layout):
    """A pyramid at 0.5 mpp whose levels are given, and need not be right."""
    layout = {"tile": (128, 128), "photometric": "rgb", "metadata": None, "compression": "zlib", **layout}
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(levels[0], resolution=(20_000, 20_000), resolutionunit=3, **layout | {"subfiletype": 0})
        for pixels in levels[1:]:
            tiff.write(pixels, **{"subfiletype": 1} | layout)
    return path
