import json
import subprocess
import sys

import numpy as np
import pytest
import shapely

from histovote.errors import InputError
from histovote.slides import annotation_formats, polygons
from histovote.slides.annotations import annotation_files, read_annotations, read_areas
from histovote.slides.readers.find import Scene
from tests.slides.makers import feature, ring, write_geojson

SQUARE = ring(0, 0, 100, 100)
TUMOR = feature(SQUARE, label="Tumor")


def read(tmp_path, document, encoding="utf-8"):
    (tmp_path / "a.geojson").write_text(json.dumps(document, ensure_ascii=False), encoding=encoding)
    return [(each.label, each.area.area) for each in read_annotations(tmp_path / "a.geojson")]


@pytest.mark.parametrize(
    "document",
    [
        {"type": "FeatureCollection", "features": [TUMOR]},
        [TUMOR],
        TUMOR,
        [{"type": "Feature", "geometry": None, "properties": {"objectType": "root", "childObjects": [TUMOR]}}],
        [TUMOR, feature(SQUARE, label="Stroma", objectType="tile"), feature(SQUARE, objectType="cell")],
        [TUMOR, {"type": "Feature", "id": "PathDetectionObject", "geometry": TUMOR["geometry"], "properties": {}}],
        [TUMOR, *(feature(ring(0, 0, 999, 999), objectType=kind) for kind in ("tmaCore", "tma_core", "TMACoreObject"))],
        [TUMOR, {"type": "Feature", "id": "TMACoreObject", "geometry": TUMOR["geometry"], "properties": {}}],
        [feature(ring(0, 0, 999, 999), objectType="tmaCore", isMissing=True, children=[TUMOR])],
        {"root": {"id": "PathRootObject", "geometry": None, "properties": {"childObjects": [TUMOR]}}, "tmaGrid": {}},
        [TUMOR, {**TUMOR, "geometry": {"type": "LineString", "coordinates": SQUARE}}],
        [TUMOR, {**TUMOR, "geometry": {"type": "Point", "coordinates": [1, 2]}}],
    ],
)
def test_every_export_gives_just_the_drawn_areas(tmp_path, document):
    assert read(tmp_path, document) == [("Tumor", 10_000)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("classification", "label"),
    [
        ({"name": "Nécrose", "color": [1, 2, 3]}, "Nécrose"),
        ({"name": "Tumor", "colorRGB": -3670016}, "Tumor"),
        ({"names": ["Tumor", "Positive"], "color": [1, 2, 3]}, "Tumor: Positive"),
        ({"parentClass": {"name": "Tumor"}, "name": "Positive"}, "Tumor: Positive"),
        (" Immune  cells", "Immune cells"),
        ("Tumor\0", "Tumor"),
        (["Tumor", "Positive"], "Tumor: Positive"),
        (None, None),
        ({}, None),
    ],
)
def test_old_and_new_classifications(tmp_path, classification, label, encoding):
    assert read(tmp_path, feature(SQUARE, classification=classification), encoding) == [(label, 10_000)]


@pytest.mark.parametrize(
    ("geometry", "area"),
    [
        ({"type": "Polygon", "coordinates": [SQUARE, ring(10, 10, 50, 50)]}, 7500),
        ({"type": "MultiPolygon", "coordinates": [[SQUARE, ring(10, 10, 50, 50)], [ring(200, 0, 10, 10)]]}, 7600),
        (
            {
                "type": "GeometryCollection",
                "geometries": [TUMOR["geometry"], {"type": "Point", "coordinates": [500, 0]}],
            },
            10_000,
        ),
        ({"type": "Polygon", "coordinates": [SQUARE[:-1]], "plane": {"c": -1, "z": 0, "t": 0}}, 10_000),
        ({"type": "Polygon", "coordinates": [[[0, 0], [100, 100], [100, 0], [0, 100], [0, 0]]]}, 5000),
    ],
)
def test_shapes(tmp_path, geometry, area):
    assert read(tmp_path, {**TUMOR, "geometry": geometry}) == [("Tumor", area)]
    assert read(tmp_path, geometry) == [(None, area)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not JSON"),
        (json.dumps(TUMOR)[:-9], "not JSON"),
        ("[" * 100_000, "not JSON"),
        ("[]", "no objects"),
        ("[3]", "object 1 is not"),
        ('{"name": "a project"}', "has no 'geometry'"),
        (json.dumps([TUMOR, feature([[0, 0], [1, 1]])]), "object 2 is not"),
        (json.dumps(feature([[0, 0], ["a", 1], [5, 0], [0, 0]])), "object 1 is not"),
        (json.dumps(feature([[0, 0], [1e300, 1], [5, 0], [0, 0]])), "not a number"),
        (json.dumps(feature(SQUARE, label="tumor", objectType="tile")), "only tiles"),
        (json.dumps(feature(SQUARE, objectType="tmaCore", isMissing=False)), "only TMA cores"),
        (json.dumps(feature([[0, 0], [10**400, 1], [5, 5], [0, 0]])), "not a number"),
        ('{"type": "Polygon", "coordinates": ' + "[" * 900 + "]" * 900 + "}", "not (a number|JSON)"),
        ('{"type": "GeometryCollection", "geometries": [' * 900 + "]}" * 900, "not JSON"),
        (json.dumps(feature([[0, 0], [float("nan"), 1], [5, 5], [0, 0]])), "not a number"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, message):
    (tmp_path / "a.geojson").write_text(text)
    with pytest.raises(InputError, match=rf"a\.geojson.*{message}"):
        read_annotations(tmp_path / "a.geojson")


def test_a_region_leaves_out_what_is_to_be_ignored(tmp_path):
    ignored = feature(ring(0, 0, 50, 100), label="Ignore*")
    areas = read_areas(write_geojson(tmp_path / "a.geojson", feature(SQUARE, label="Region*"), ignored), (0, 0))
    assert (areas.area.area, areas.named) == (5000, {})


def test_a_folder_of_annotations_is_matched_by_name_and_never_by_guess(tmp_path):
    for name in ("a.geojson", "b.svs.json", "twin.geojson"):
        (tmp_path / name).touch()
    a, b, c, twin, _ = slides = [
        Scene(tmp_path / name) for name in ("a.ome.tif", "b.svs", "c.svs", "x/twin.svs", "y/twin.svs")
    ]
    found = annotation_files(tmp_path, slides)
    assert (found[a].name, found[b].name) == ("a.geojson", "b.svs.json")
    assert "no c.geojson" in found[c].message
    assert "Several slides" in found[twin].message


def test_regions_are_known_by_name_or_else_by_class(tmp_path):
    features = [
        feature(SQUARE, name="Margin", label="Tumor"),
        feature(ring(0, 0, 20, 10), name="Core"),
        feature(ring(200, 0, 10, 10), name=" Core "),
        feature(ring(300, 0, 30, 10), label="Stroma"),
        feature(ring(400, 0, 10, 10)),
        feature(ring(0, 0, 10, 10), name="fold", label="Ignore*"),
    ]
    areas = read_areas(write_geojson(tmp_path / "a.geojson", *features), (0, 0))
    assert [(name, area.area) for name, area in areas.named.items()] == [
        ("Margin", 9900),
        ("Core", 200),
        ("Stroma", 300),
    ]
    assert areas.area.area == 10_400


def circle(points, wobble=0.0):
    angles = np.linspace(0, 2 * np.pi, points)
    noise = np.random.default_rng(0).normal(0, wobble, (points, 2))
    return (np.stack([np.cos(angles), np.sin(angles)], 1) * 20_000 + 30_000 + noise).round(2).tolist()


PAST_A_LIMIT = {
    "scribble": lambda: feature(np.random.default_rng(0).uniform(0, 900, (3000, 2)).tolist()),
    "lattice": lambda: [feature(ring(*box)) for n in range(0, 3000, 3) for box in ((n, -9, 1, 3100), (-9, n, 3100, 1))],
    "pile": lambda: [feature(SQUARE, label=str(number)) for number in range(5000)],
    "names": lambda: [feature(ring(3 * number, 0, 2, 2), name=str(number)) for number in range(2001)],
    "points": lambda: feature([[1, 2]] * (polygons.MAX_POINTS + 1)),
    "lists": lambda: "[" * (annotation_formats.MAX_LISTS + 1),
    "values": lambda: "," * (annotation_formats.MAX_VALUES + 1),
}
CAPPED = """
import pathlib, resource, sys
from histovote.errors import InputError
from histovote.slides.annotations import read_areas
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for file in pathlib.Path(sys.argv[1]).iterdir():
    try:
        read_areas(file, (0, 0))
    except InputError as error:
        print(file.name, error.code)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_files_past_a_limit_are_refused_under_a_cap_on_memory_and_time(tmp_path):
    for name, make in PAST_A_LIMIT.items():
        (tmp_path / name).write_text(json.dumps(make()))
    with (tmp_path / "bytes").open("wb") as file:
        file.truncate(2**32)
    run = subprocess.run([sys.executable, "-c", CAPPED, tmp_path], capture_output=True, text=True, check=True)
    assert set(run.stdout.splitlines()) == {f"{name} annotations_too_large" for name in (*PAST_A_LIMIT, "bytes")}


def test_a_long_shaky_outline_is_within_the_limits(tmp_path):
    assert read(tmp_path, feature(circle(20_000, wobble=4))) == [(None, pytest.approx(np.pi * 20_000**2, rel=1e-3))]


@pytest.mark.parametrize("seed", range(5))
def test_crossings_are_counted(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    shapes = [shapely.Polygon(rng.random((count, 2))) for count in rng.integers(3, 30, 4)]
    ends = [np.stack([points[:-1], points[1:]], 1) for points in map(shapely.get_coordinates, shapes)]
    edges = shapely.linestrings(np.concatenate(ends))
    crossings = shapely.crosses(edges[:, None], edges).sum() // 2
    for limit, refused in ((crossings - 1, True), (crossings, False)):
        monkeypatch.setattr(polygons, "MAX_CROSSINGS", limit)
        assert polygons.cross_too_often(shapes) == refused
