"""The objects in an annotation file: the GeoJSON of QuPath 0.2 and later, or the XML of Aperio's ImageScope or ASAP."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.parsers import expat

import shapely

from histovote.errors import InputError

MAX_BYTES = 256_000_000
MAX_VALUES = 16_000_000
MAX_LISTS = 6_000_000
"""These two decide the memory that parsing takes. A point is a list of two values, and a scanned tile 45 values."""

REJECTED = "rejected"
IGNORE = "ignore*"
"""QuPath's class for what no analysis should see."""

_KINDS = {
    **dict.fromkeys(("tile", "pathtileobject"), "tile"),
    **dict.fromkeys(("cell", "pathcellobject", "detection", "pathdetectionobject"), "detection"),
    **dict.fromkeys(("tmacore", "tma_core", "tmacoreobject"), "TMA core"),
    **dict.fromkeys(("root", "pathrootobject"), "root"),
}
_DETECTION = {"properties": {"objectType": "detection"}}
_SAME_PROBABILITY = 1e-6
_XML_START = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*<")
_EXCLUDED_GROUPS = ("exclusion", "_2")
"""In Camelyon's files, these outline what is no tumour, inside a tumour's outline."""


def rejected_class(classes: Sequence[str]) -> str:
    """The class of rejected tiles in QuPath. If a model has that class, a star tells them apart."""
    name = REJECTED
    while name in (each.strip().casefold() for each in classes):
        name += "*"
    return name


def too_large(file: Path, found: str) -> InputError:
    return InputError(
        "annotations_too_large",
        f"{file} is too large: it has {found}. Select only the annotations or tiles that you need, simplify their "
        "shapes, and export those.",
    )


def read_objects(file: Path) -> Iterator[Any]:
    """The objects of a FeatureCollection, a list or one Feature, with those that a hierarchy nests in them."""
    waiting = [_parse(file)]
    while waiting:
        item = waiting.pop()
        if isinstance(item, list):
            waiting += reversed(item)
        elif isinstance(item, dict) and ("features" in item or "root" in item):
            waiting.append(item.get("features") or item.get("root") or [])
        else:
            yield item
            waiting.append(_children(item))


def kind_of(feature: dict[str, Any]) -> str:
    """One of the values of `_KINDS`, or "annotation", which is what QuPath makes of any other type."""
    properties = feature.get("properties") or {}
    stated = properties.get("objectType") or properties.get("object_type") or properties.get("type")
    return _KINDS.get(str(stated or feature.get("id")).casefold(), "annotation")


def qupath_class(classification: Any) -> str | None:
    """A class as QuPath shows it. A derived class is a list of names from 0.4 on, and a chain of parents before."""
    if isinstance(classification, dict):
        names = classification.get("names") or [
            qupath_class(classification.get("parentClass")),
            classification.get("name"),
        ]
    else:
        names = classification if isinstance(classification, list) else [classification]
    return ": ".join(text for name in names if name is not None and (text := _tidy(str(name)))) or None


def _measurements(properties: dict[str, Any]) -> dict[str, Any]:
    found = properties.get("measurements") or {}
    return {each["name"]: each["value"] for each in found} if isinstance(found, list) else found  # A list before 0.4.


def is_rejected(properties: dict[str, Any], label: str | None) -> bool:
    """Whether a tile's class is that of rejected tiles, and not a class of the model with that name."""
    predicted = (properties.get("metadata") or {}).get("predicted")
    if label == REJECTED:
        return f"prob_{REJECTED}" not in _measurements(properties) and predicted != rejected_class([REJECTED])
    return (label or "").rstrip("*") == REJECTED


def was_reclassified(properties: dict[str, Any], label: str | None) -> bool | None:
    """Whether a tile's class was changed after `histovote slide` wrote it. None if it holds no model's answer."""
    metadata, measurements = properties.get("metadata") or {}, _measurements(properties)
    if "verdict" not in metadata and "confident" not in measurements:
        return None
    if label is None or is_rejected(properties, label):
        return False
    if metadata.get("verdict") == REJECTED:
        return True
    if "predicted" in metadata:
        return _parts(label) != _parts(metadata["predicted"])
    # QuPath keeps an object's metadata only from 0.5 on, and its measurements always.
    probabilities = {_parts(key[5:]): float(value) for key, value in measurements.items() if key.startswith("prob_")}
    if not probabilities:
        return None if "verdict" in metadata else True
    return probabilities.get(_parts(label), -1) < max(probabilities.values()) - _SAME_PROBABILITY


def _parts(name: str) -> tuple[str, ...]:
    """QuPath splits a class's name at colons, and trims each part."""
    return tuple(map(_tidy, name.split(":")))


def _tidy(text: str) -> str:
    """Single spaces, and none of the characters that a terminal obeys or UTF-8 can't hold."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f\ud800-\udfff]+", " ", text).strip()


def _parse(file: Path) -> Any:
    try:
        with file.open("rb") as stream:
            data = None if file.stat().st_size > MAX_BYTES else stream.read(file.stat().st_size or MAX_BYTES + 1)
    except OSError as error:
        raise InputError("bad_geojson", f"Can't read {file}: {error.strerror}.") from error
    if data is None or len(data) > MAX_BYTES:
        raise too_large(file, f"over {MAX_BYTES // 10**6} MB")
    if _XML_START.match(data):
        if data.count(b"<") > MAX_LISTS or data.count(b"=") > MAX_VALUES:
            raise too_large(file, f"over {MAX_VALUES // 10**6} million values, or {MAX_LISTS // 10**6} million tags")
        return _XmlReader(file).read(data)
    if (lists := data.count(b"[") + data.count(b"{")) > MAX_LISTS or lists + data.count(b",") > MAX_VALUES:
        raise too_large(file, f"over {MAX_VALUES // 10**6} million values, or {MAX_LISTS // 10**6} million lists")
    try:
        return json.loads(data, object_hook=_without_detections)
    except UnicodeDecodeError as error:
        raise InputError(
            "bad_geojson", f"{file} is not JSON in UTF-8. If it is compressed, unpack it; if not, save it as UTF-8."
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(
            "bad_geojson",
            f"{file} is not JSON or XML ({error}). In QuPath, use File > Export objects as GeoJSON, uncompressed.",
        ) from error


def _without_detections(item: dict[str, Any]) -> dict[str, Any]:
    """Cells can be nearly all of a file, so their outlines are dropped as they are parsed."""
    is_detection = isinstance(item.get("properties"), dict) and kind_of(item) == "detection"
    return _DETECTION if is_detection and not _children(item) else item


def _children(item: Any) -> Any:
    properties = item.get("properties") if isinstance(item, dict) else None
    return (isinstance(properties, dict) and (properties.get("childObjects") or properties.get("children"))) or []


class _XmlReader:
    """Turns XML into GeoJSON features as it is parsed, with no tree. A DTD is refused, so no entity is expanded."""

    def __init__(self, file: Path) -> None:
        self._file, self._root = file, ""
        self._layer: dict[str, str] = {}
        self._shapes: list[tuple[dict[str, str], dict[str, str], list[tuple[float, float, float]]]] = []
        """Each shape's layer, its attributes, and its points with their order."""

    def read(self, data: bytes) -> list[dict[str, Any]]:
        def refuse(*_: object) -> None:
            raise ValueError("it has a DOCTYPE, which neither program writes")

        parser = expat.ParserCreate()
        parser.StartDoctypeDeclHandler, parser.StartElementHandler = refuse, self._start
        try:
            parser.Parse(data, True)
        except (expat.ExpatError, ValueError, LookupError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)[:120]
            where = f"{self._file}, line {parser.CurrentLineNumber}"
            raise InputError("bad_xml", f"{where} is not the XML of Aperio's ImageScope or ASAP: {cause}.") from error
        return [self._feature(layer, shape, [point[1:] for point in sorted(at)]) for layer, shape, at in self._shapes]

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._root = self._root or tag
        match self._root, tag:
            case "Annotations", "Annotation":
                self._layer = attributes | {"Id": str(len(self._shapes))}
            case "Annotations", "Attribute" if not self._shapes or self._shapes[-1][0] is not self._layer:
                self._layer["Name"] = self._layer.get("Name") or attributes.get("Value") or attributes.get("Name", "")
            case ("Annotations", "Region") | ("ASAP_Annotations", "Annotation"):
                self._shapes.append((self._layer, attributes, []))
            case ("Annotations", "Vertex") | ("ASAP_Annotations", "Coordinate"):
                points = self._shapes[-1][2]
                # Both write numbers as the computer's language does.
                x, y = (float(attributes[axis].replace(",", ".")) for axis in "XY")
                points.append((float(attributes.get("Order", len(points))), x, y))
            case root, _ if root not in ("Annotations", "ASAP_Annotations"):
                raise ValueError(f"it starts with <{root[:40]}>")

    def _feature(self, layer: dict[str, str], shape: dict[str, str], points: list[Any]) -> dict[str, Any]:
        kind, text = shape.get("Type", "0").lower(), shape.get("Text")
        if layer:
            label = layer.get("Name") or text
        else:
            group = shape.get("PartOfGroup", "None")
            label = None if group == "None" else IGNORE if group.lower() in _EXCLUDED_GROUPS else group
            text = None if label or re.fullmatch(r"(Annotation |_)\d+", shape.get("Name", "")) else shape.get("Name")
        # Aperio's types are 0 for an outline, 1 for a rectangle and 2 for an ellipse, which is given by two corners.
        if kind in ("1", "2", "rectangle") and len(points) == 2:
            (left, top), (right, bottom) = points
            unit = shapely.Point(0.5, 0.5).buffer(0.5) if kind == "2" else shapely.box(0, 0, 1, 1)
            points = (shapely.get_coordinates(unit) * (right - left, bottom - top) + (left, top)).tolist()
        has_area = kind in ("0", "1", "2", "polygon", "spline", "rectangle") and len(points) > 2
        properties = {"classification": label, "name": text, "xml_layer": layer.get("Id", "")}
        return {
            "geometry": {"type": "Polygon", "coordinates": [points]} if has_area else None,
            "properties": properties | {"xml_negative": shape.get("NegativeROA") == "1"},
        }
