"""The objects in a GeoJSON file, in the forms that QuPath 0.2 and later write."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from histovote.errors import InputError

MAX_BYTES = 256_000_000
MAX_VALUES = 16_000_000
MAX_LISTS = 6_000_000
"""These two decide the memory that parsing takes. A point is a list of two values, and a scanned tile 45 values."""

REJECTED = "rejected"
"""The one class of `tiles.geojson` that names no tissue."""

_KINDS = {
    **dict.fromkeys(("tile", "pathtileobject"), "tile"),
    **dict.fromkeys(("cell", "pathcellobject", "detection", "pathdetectionobject"), "detection"),
    **dict.fromkeys(("tmacore", "tma_core", "tmacoreobject"), "TMA core"),
    **dict.fromkeys(("root", "pathrootobject"), "root"),
}
_DETECTION = {"properties": {"objectType": "detection"}}
_SAME_PROBABILITY = 1e-6


def too_large(file: Path, found: str) -> InputError:
    return InputError(
        "annotations_too_large",
        f"{file} is too large: it has {found}. In QuPath, select only the annotations or tiles that you need, simplify "
        "their shapes, and export the selected objects.",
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


def was_reclassified(properties: dict[str, Any], label: str | None) -> bool | None:
    """Whether a tile's class was changed after `histovote slide` wrote it. None if it holds no model's answer."""
    metadata, measurements = properties.get("metadata") or {}, properties.get("measurements") or {}
    if isinstance(measurements, list):  # Before QuPath 0.4.
        measurements = {each["name"]: each["value"] for each in measurements}
    if "verdict" not in metadata and "confident" not in measurements:
        return None
    if label is None or label == REJECTED:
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
            f"{file} is not JSON ({error}). In QuPath, use File > Export objects as GeoJSON, with no compression.",
        ) from error


def _without_detections(item: dict[str, Any]) -> dict[str, Any]:
    """Cells can be nearly all of a file, so their outlines are dropped as they are parsed."""
    is_detection = isinstance(item.get("properties"), dict) and kind_of(item) == "detection"
    return _DETECTION if is_detection and not _children(item) else item


def _children(item: Any) -> Any:
    properties = item.get("properties") if isinstance(item, dict) else None
    return (isinstance(properties, dict) and (properties.get("childObjects") or properties.get("children"))) or []
