import math

import pytest

from histovote.errors import InputError
from histovote.slides import annotation_formats, scan_slides
from histovote.slides.annotation_formats import rejected_class
from histovote.slides.annotations import annotation_files, read_annotations, read_areas
from histovote.slides.readers.find import Scene
from tests.slides.makers import feature, labels_of, mosaic, ring, write_geojson, write_scn


def aperio(points, **attributes):
    vertices = "".join(f'<Vertex X="{x}" Y="{y}" Z="0"/>' for x, y in points)
    given = "".join(f' {name}="{value}"' for name, value in attributes.items())
    return f'<Region{given}><Attributes><Attribute Value="no"/></Attributes><Vertices>{vertices}</Vertices></Region>'


def asap(points, group, kind="Polygon"):
    lines = [f'<Coordinate Order="{order}" X="{x},0" Y="{y}"/>' for order, (x, y) in enumerate(points)]
    start = f'<Annotation Name="Annotation 1" Type="{kind}" PartOfGroup="{group}">'
    return f"{start}<Coordinates>{''.join(sorted(lines, key=lambda line: line[20:]))}</Coordinates></Annotation>"


def write(tmp_path, text, encoding="utf-8"):
    (tmp_path / "a.xml").write_text(text, encoding=encoding)
    return tmp_path / "a.xml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_aperio_layers_are_classes_with_holes_and_islands(tmp_path, encoding):
    tumor = aperio(ring(0, 0, 100, 100)) + aperio(ring(10, 10, 50, 50), NegativeROA=1) + aperio(ring(20, 20, 10, 10))
    stroma = aperio([(0, 0), (40, 20)], Type=2) + aperio([(0, 0), (9, 9), (0, 9)], Type=4)
    text = f"""<Annotations><Annotation Name="Tumör"><Regions>{tumor}</Regions></Annotation>
        <Annotation Name=""><Attributes><Attribute Name="Stroma" Value=""/></Attributes>{stroma}</Annotation>
        <Annotation>{aperio(ring(0, 0, 30, 30), Type=1, Text="Fat")}</Annotation></Annotations>"""
    found = read_annotations(write(tmp_path, text, encoding))
    assert [each.label for each in found] == ["Tumör", "Tumör", "Stroma", "Fat"]
    assert [each.area.area for each in found] == pytest.approx([7500, 100, 200 * math.pi, 900], rel=0.005)


def test_asap_groups_are_classes_counted_from_the_corner_of_the_glass(tmp_path):
    shapes = [
        asap(ring(100, 200, 100, 100)[:4], "Tumor", "Spline"),
        asap(ring(110, 210, 10, 10), "Exclusion"),
        asap(ring(500, 500, 10, 10), "None", "PointSet"),
    ]
    file = write(tmp_path, f"<ASAP_Annotations><Annotations>{''.join(shapes)}</Annotations></ASAP_Annotations>")
    assert annotation_files(tmp_path, [scene := Scene(tmp_path / "a.mrxs")])[scene] == file
    found = read_areas(file, (100, 200))
    assert (found.area.bounds, found.area.area, list(found.named)) == ((0, 0, 100, 100), 9900, ["Tumor"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('<!DOCTYPE a [<!ENTITY b "c">]><Annotations>&b;</Annotations>', "DOCTYPE"),
        ("<annotations/>", "starts with <annotations>"),
        ("<Annotations><Annotation>", "no element found"),
        ("<Annotations/>", "no objects"),
        ('<Annotations><Region><Vertex X="1"/></Region></Annotations>', "no 'Y'"),
        (f"<Annotations>{aperio([(0, 0), (1, 'nan'), (5, 0)])}</Annotations>", "not a number"),
        ("<Annotations>" + "<a/>" * 100, "too large"),
    ],
)
def test_bad_xml_names_the_cause(tmp_path, monkeypatch, text, cause):
    monkeypatch.setattr(annotation_formats, "MAX_LISTS", 99)
    with pytest.raises(InputError, match=cause):
        read_annotations(write(tmp_path, text))


@pytest.mark.parametrize("name", ["aperio.xml", "asap.xml"])
def test_real_xml(real_data, name):
    found = read_areas(real_data.parent / "faults/annotations" / name, (0, 0))
    assert (found.area.bounds, list(found.named)) == ((300, 300, 1200, 750), ["Tumor"])


def test_a_class_called_rejected_is_not_that_of_rejected_tiles(tmp_path):
    assert (rejected_class(["tumor"]), rejected_class(["tumor", "Rejected"])) == ("rejected", "rejected*")

    def tile(label, predicted, verdict):
        measurements = {"confident": 0} | ({} if verdict == "rejected" else {"prob_rejected": 0.5, "prob_tumor": 0.5})
        metadata = {"predicted": predicted, "verdict": verdict}
        return feature(ring(0, 0, 9, 9), label=label, objectType="tile", measurements=measurements, metadata=metadata)

    file = write_geojson(
        tmp_path / "a.geojson",
        tile("rejected", "rejected", "uncertain"),
        tile("rejected*", "rejected*", "rejected"),
        tile("rejected", "tumor", "uncertain"),
        tile("rejected", "rejected*", "rejected"),
    )
    found = [(each.label, each.reclassified) for each in read_annotations(file, "all")]
    assert found == [("rejected", False), ("rejected", True), ("rejected", True)]


def test_xml_marks_the_same_tiles_where_the_scanned_area_starts_elsewhere(tmp_path, model):
    file = write(tmp_path, f"<ASAP_Annotations>{asap(ring(428, 328, 64, 64), 'Tumor')}</ASAP_Annotations>")
    scan_slides(write_scn(tmp_path / "a.scn", mosaic()[0], (300, 200)), tmp_path, model=model, region=file)
    assert list(labels_of(tmp_path, "a")) == [(428, 328)]  # The CSV counts from the corner of the glass too.
