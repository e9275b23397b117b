"""Scale and channels, from the descriptions that OME, ImageJ and Aperio put in a TIFF."""

import re
from dataclasses import dataclass, replace
from xml.etree import ElementTree

from histovote.errors import InputError
from histovote.imaging import errors
from histovote.imaging.picture import INCH, MICROMETRES, Scale, density_mpp, stated_mpp

_RESOLUTION_UNITS = {2: INCH, 3: 1e4, 4: 1e3, 5: 1.0}
"""Inch and centimetre are TIFF's own; millimetre and micrometre are DNG's."""

_NAMED_COLOURS = {"red": 0, "r": 0, "green": 1, "g": 1, "blue": 2, "b": 2}
_PURE_COLOURS = {0xFF0000: 0, 0x00FF00: 1, 0x0000FF: 2}
_DYE = re.compile(
    r"(?<![a-z])(dapi|hoechst|fitc|tritc|e?[gryc]fp|mcherry|texas|alexa|af ?\d{3}|cy ?\d|opal|atto|dylight|residual)"
    r"(?![a-z])|fluor"
)


@dataclass(frozen=True)
class Channel:
    name: str = ""
    colour: int | None = None
    """As it is displayed: 0xRRGGBB."""
    fluorescent: bool = False


@dataclass(frozen=True)
class Metadata:
    scale: Scale = None
    channels: tuple[Channel, ...] = ()
    planes: int = 1
    """Focal planes and time points that may lie behind a single page."""


def read_metadata(
    description: str, height: int, width: int, resolution: tuple[float, float], unit: int | None
) -> Metadata:
    """What the first page's description says of the image of this size. Its resolution tags are the last resort."""
    try:
        metadata = _read_description(description, height, width, resolution)
    except (ElementTree.ParseError, ValueError) as error:
        cause = f"The TIFF file's description, which holds its scale, is corrupt: {str(error)[:120]!r}."
        return Metadata(InputError("corrupt", cause, "mpp", "Give the scale with {}."))
    return replace(metadata, scale=metadata.scale or resolution_mpp(resolution, unit))


def _read_description(description: str, height: int, width: int, resolution: tuple[float, float]) -> Metadata:
    if description.rstrip().endswith("OME>"):
        return _read_ome(description, height, width)
    if description.startswith("ImageJ="):
        return _read_imagej(description, resolution)
    if description.startswith("Aperio") and (found := re.search(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+)", description)):
        mpp = float(found[1].replace(",", "."))
        return Metadata(stated_mpp(mpp, mpp))
    return Metadata()


def resolution_mpp(resolution: tuple[float, float], unit: int | None) -> Scale:
    """The mpp from the resolution tags. Without a unit tag, TIFF means inches."""
    return density_mpp(*resolution, _RESOLUTION_UNITS.get(unit or 2, 0.0))


def rgb_order(channels: tuple[Channel, ...]) -> list[int]:
    """Which of three channels are red, green and blue: by name, else by display colour, else as they come."""
    names = [channel.name.strip().lower() for channel in channels]
    if any(map(_DYE.search, names)) or any(channel.fluorescent for channel in channels):
        listed = ", ".join(repr(channel.name[:40]) for channel in channels)
        raise errors.multi_channel(f"channels other than red, green and blue ({listed})")
    by_name = [_NAMED_COLOURS.get(name) for name in names]
    by_colour = [_PURE_COLOURS.get(channel.colour or 0) for channel in channels]
    for places in (by_name, by_colour):
        if set(places) == {0, 1, 2}:
            return [places.index(colour) for colour in range(3)]
    return [0, 1, 2]


def _read_ome(description: str, height: int, width: int) -> Metadata:
    for pixels in ElementTree.fromstring(description).iterfind("{*}Image/{*}Pixels"):
        if (pixels.get("SizeY"), pixels.get("SizeX")) == (str(height), str(width)):
            across, down = (_ome_length(pixels, f"PhysicalSize{axis}") for axis in "XY")
            count = min(int(pixels.get("SizeC", 1)), 2**16)
            channels = tuple(_ome_channel(channel) for channel in pixels.iterfind("{*}Channel"))
            mpp = stated_mpp(across or down, down or across)
            return Metadata(mpp, channels if len(channels) == count else (Channel(),) * count)
    return Metadata()


def _ome_length(pixels: ElementTree.Element, name: str) -> float:
    return float(pixels.get(name, 0)) * MICROMETRES.get(pixels.get(f"{name}Unit", "µm"), 0.0)


def _ome_channel(channel: ElementTree.Element) -> Channel:
    fluorescent = bool(channel.get("Fluor")) or channel.get("ContrastMethod") == "Fluorescence"
    return Channel(channel.get("Name", ""), int(channel.get("Color", -1)) >> 8 & 0xFFFFFF, fluorescent)


def _read_imagej(description: str, resolution: tuple[float, float]) -> Metadata:
    fields = dict(line.split("=", 1) for line in description.splitlines() if "=" in line)
    unit = MICROMETRES.get(fields.get("unit", "").strip().lower(), 0.0)
    mpp: Scale = None
    if unit >= MICROMETRES["cm"]:
        mpp = density_mpp(*resolution, unit)
    elif min(resolution) > 0:
        mpp = stated_mpp(unit / resolution[0], unit / resolution[1])
    channels = max(1, min(int(fields.get("channels", 1)), 2**16))
    images = int(fields.get("images", 1))
    return Metadata(mpp, (Channel(),) * channels, images // 3 if channels == 3 else images)
