import json
import shutil
import uuid

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from histovote.cli.main import main
from histovote.data.labelled import read_labelled
from histovote.slides import cut_tiles, scan_slides
from tests.slides.makers import feature, mosaic, read_csv, ring, write_geojson, write_svs

PIXELS, TRUTH = mosaic(4, 4, margin=4)
ALL = feature(ring(256, 256, 256, 256), label="A")
FIRST = "a_x256_y256.png"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "set"


@pytest.fixture
def slide(tmp_path):
    return write_svs(tmp_path / "a.svs", PIXELS)


@pytest.fixture
def cut(tmp_path, slide, out):
    def cut(*features, **settings):
        file = write_geojson(tmp_path / "a.geojson", *features)
        return cut_tiles(slide, file, out, tile_size=64, tile_mpp=0.5, **settings)[0]

    return cut


def classes(out):
    """Each tile's class, on which the folders and the list must agree."""
    listed, found = read_labelled(out / "labels.csv"), sorted(out.glob("[!.]*/*.png"))
    labels = {path.name: listed.classes[label] for path, label in zip(listed.paths, listed.labels, strict=True)}
    assert sorted(listed.paths) == found
    assert sorted(labels.items()) == sorted((path.name, path.parent.name.lower()) for path in found)
    return labels


def edit_list(out, old, new):
    text = (out / "labels.csv").read_text()
    assert old in text
    (out / "labels.csv").write_text(text.replace(old, new))


def move(out, how=shutil.move):
    (out / "B").mkdir()
    how(out / "A" / FIRST, out / "B" / FIRST)


EDITS = {
    "moved": (move, "b"),
    "copied": (lambda out: move(out, shutil.copy), "b"),
    "relabelled": (lambda out: edit_list(out, f"{FIRST},A", f"{FIRST},B"), "b"),
    "moved-and-relabelled": (lambda out: (move(out), edit_list(out, f"A/{FIRST},A", f"B\\{FIRST},b")), "b"),
    "moved-and-unlisted": (lambda out: (move(out), edit_list(out, f"A/{FIRST},A,a,0.5\n", "")), "b"),
    "moved-with-no-list": (lambda out: (move(out), (out / "labels.csv").unlink()), "b"),
    "moved-with-no-record": (lambda out: (move(out), shutil.rmtree(out / ".cuts")), "b"),
    "deleted": (lambda out: (out / "A" / FIRST).unlink(), None),
    "unlisted": (lambda out: edit_list(out, f"A/{FIRST},A,a,0.5\n", ""), None),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_correction_outlasts_every_later_cut(out, cut, name):
    edit, expected = EDITS[name]
    cut(ALL)
    edit(out)
    for label in ("A", "A", "C"):
        result = cut(feature(ring(256, 256, 256, 256), label=label))
        found = classes(out)
        assert found.pop(FIRST, None) == expected
        assert list(found.values()) == [label.lower()] * 15
        assert (result.added, result.corrections_kept) == (15, 1)


def test_a_correction_holds_its_place_when_the_grid_shifts(out, cut):
    cut(ALL)
    move(out)
    cut(feature(ring(266, 256, 192, 64), label="A"))
    assert classes(out) == {FIRST: "b", "a_x330_y256.png": "a", "a_x394_y256.png": "a"}


def test_with_every_tile_deleted_a_slide_starts_again(out, cut):
    cut(ALL)
    shutil.rmtree(out / "A")
    cut(ALL)
    assert len(classes(out)) == 16


def test_the_patient_and_the_users_columns_stay(out, cut):
    cut(ALL, group="patient 7")
    edit_list(out, "mpp\n", "mpp,note\n")
    edit_list(out, f"{FIRST},A,patient 7,0.5", f"{FIRST},A,patient 7,0.5,fold")
    cut(ALL)
    rows = read_csv(out / "labels.csv")
    assert [(row["group"], row["note"]) for row in rows] == [("patient 7", "fold")] + [("patient 7", "")] * 15


@pytest.fixture
def scanned(tmp_path, slide, registry):
    scan_slides(slide, tmp_path / "scan", model="toy", registry=registry.root)
    return json.loads((tmp_path / "scan/a.tiles.geojson").read_text())["features"]


def exported(features, changes, version=(0, 5)):
    """As QuPath writes tiles back: with ids, float32 measurements, and metadata only from 0.5 on."""
    features = json.loads(json.dumps(features))
    for number, each in enumerate(features):
        properties = each["properties"]
        each["id"] = str(uuid.UUID(int=number))
        if number in changes:
            properties["classification"] = {"name": changes[number], "color": [1, 2, 3]}
        properties["measurements"] = {
            key: float(np.float32(value)) for key, value in properties["measurements"].items()
        }
        if version < (0, 5):
            del properties["metadata"]
        if version < (0, 4):
            properties["measurements"] = [{"name": k, "value": v} for k, v in properties["measurements"].items()]
            properties["object_type"] = properties.pop("objectType")
    return features


@pytest.mark.parametrize("version", [(0, 3), (0, 4), (0, 5)])
def test_only_reclassified_tiles_of_a_scan_are_cut(out, cut, scanned, version):
    other = "stroma" if TRUTH[320, 256] == "tumor" else "tumor"
    features = exported(scanned, {0: "epidermis", 1: other, 2: "rejected", 3: "Ignore*"}, version)
    assert cut(*features).counts == {"epidermis": 1, other: 1}
    assert classes(out) == {FIRST: "epidermis", "a_x320_y256.png": other}
    assert np.array_equal(Image.open(out / "epidermis" / FIRST), PIXELS[256:320, 256:320])


@pytest.mark.parametrize("kind", ["tile", "annotation"])
def test_the_models_own_answers_are_cut_only_when_asked_for(tmp_path, slide, out, scanned, kind):
    for each in scanned:
        each["properties"]["objectType"] = kind
    file = write_geojson(tmp_path / "a.geojson", *scanned)
    command = f"tiles {slide} --annotations {file} --out {out} --tile-size 64 --tile-mpp 0.5".split()
    refused = CliRunner().invoke(main, command)
    assert (refused.exit_code, "--all-tiles" in refused.stderr, out.exists()) == (1, True, False)
    assert CliRunner().invoke(main, [*command, "--all-tiles"]).exit_code == 0
    assert classes(out) == {f"a_x{x}_y{y}.png": label for (x, y), label in TRUTH.items()}


def test_rounds_of_corrections_add_to_each_other_and_to_annotations(out, cut, scanned):
    cut(ALL)
    cut(*exported(scanned, {0: "B", 1: "B"}))
    cut(*exported(scanned, {1: "C", 2: "C"}))
    (out / "C/a_x384_y256.png").unlink()
    cut(*exported(scanned, {1: "C", 2: "C"}))
    before = classes(out)
    cut(ALL)
    assert classes(out) == before
    assert (before.pop(FIRST), before.pop("a_x320_y256.png"), list(before.values())) == ("b", "c", ["a"] * 13)
