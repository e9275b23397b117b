import json

import pytest

from histovote.errors import InputError
from histovote.slides.annotations import annotation_files, read_annotations, read_region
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
        (json.dumps(feature(SQUARE, label="tumor", objectType="tile")), "only points, lines, tiles or detections"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, message):
    (tmp_path / "a.geojson").write_text(text)
    with pytest.raises(InputError, match=rf"a\.geojson.*{message}"):
        read_annotations(tmp_path / "a.geojson")


def test_a_region_leaves_out_what_is_to_be_ignored(tmp_path):
    ignored = feature(ring(0, 0, 50, 100), label="Ignore*")
    assert read_region(write_geojson(tmp_path / "a.geojson", feature(SQUARE, label="Region*"), ignored)).area == 5000


def test_a_folder_of_annotations_is_matched_by_name_and_never_by_guess(tmp_path):
    for name in ("a.geojson", "b.svs.json", "twin.geojson"):
        (tmp_path / name).touch()
    a, b, c, twin, _ = slides = [
        tmp_path / name for name in ("a.ome.tif", "b.svs", "c.svs", "x/twin.svs", "y/twin.svs")
    ]
    find = annotation_files(tmp_path, slides)
    assert (find(a).name, find(b).name) == ("a.geojson", "b.svs.json")
    with pytest.raises(InputError, match=r"no c\.geojson"):
        find(c)
    with pytest.raises(InputError, match="Several slides"):
        find(twin)
