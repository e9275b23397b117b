import numpy as np
import pytest
import tifffile
from click.testing import CliRunner
from PIL import Image

from histovote.cli.main import main
from histovote.data.labelled import read_labelled
from histovote.errors import HistovoteError, UsageError
from histovote.imaging.decode import read_image
from histovote.slides import cut_tiles
from tests.slides.makers import (
    contents,
    enlarge,
    feature,
    mosaic,
    read_csv,
    ring,
    write_geojson,
    write_scn,
    write_svs,
    write_tiff,
)

PIXELS, TRUTH = mosaic(4, 4, margin=4)
ALL = ring(256, 256, 256, 256)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "set"


@pytest.fixture
def cut(tmp_path, out):
    def cut(*features, slide="a.svs", **settings):
        path = tmp_path / slide
        path.exists() or write_svs(path, PIXELS)
        file = write_geojson(tmp_path / "a.geojson", *features)
        return cut_tiles(path, file, out, tile_size=64, tile_mpp=0.5, **settings)[0]

    return cut


def test_the_command_cuts_a_set_that_the_model_agrees_with(tmp_path, out, registry, model):
    for name, times in {"x20": 1, "x40": 2}.items():
        write_svs(tmp_path / f"in/{name}.svs", enlarge(PIXELS, times), 0.5 / times)
        squares = [
            feature(ring(*np.multiply((x, y, 64, 64), times).tolist()), label=label.title())
            for (x, y), label in TRUTH.items()
        ]
        write_geojson(tmp_path / f"in/{name}.geojson", *squares)
    folder = str(tmp_path / "in")
    options = ["--annotations", folder, "--out", str(out), "--model", "toy", "--registry", str(registry.root)]
    result = CliRunner().invoke(main, ["tiles", folder, *options])
    assert result.exit_code == 0
    assert "32 tiles of 64 px at 0.5 mpp" in result.stdout
    for place in (out / "labels.csv", out):
        data = read_labelled(place)
        assert (sorted(data.groups), set(data.mpp)) == (["x20"] * 16 + ["x40"] * 16, {0.5})
    assert [each.label for each in model.predict(data.paths)] == [data.classes[label] for label in data.labels]
    assert read_image(data.paths[0]).mpp == pytest.approx(0.5)


def test_tiles_are_the_slides_pixels_in_qupaths_coordinates(tmp_path, out, cut):
    write_scn(tmp_path / "a.scn", PIXELS, (300, 200))
    cut(feature(ring(270, 300, 64, 64), label="Tumor"), slide="a.scn")
    assert np.array_equal(Image.open(out / "Tumor/a_x270_y300.png"), PIXELS[300:364, 270:334])


@pytest.mark.parametrize(
    ("features", "counts"),
    [
        ([feature(ALL, ring(320, 320, 128, 64), label="A")], {"A": 14}),
        ([feature(ALL, label="A"), feature(ALL, label="A")], {"A": 16}),
        ([feature(ALL, label="A"), feature(ring(320, 320, 128, 64), label="B")], {"A": 14, "B": 2}),
        ([feature(ring(256, 256, 192, 64), label="A"), feature(ring(384, 256, 128, 64), label="B")], {"A": 2, "B": 1}),
        ([feature(ALL, label="A"), feature(ring(256, 256, 64, 256), label="Ignore*")], {"A": 12}),
        ([feature(ALL, label="Region*"), feature(ALL), feature(ring(256, 256, 64, 64), label="A")], {"A": 1}),
        ([feature(ring(-64, -64, 2000, 2000), label="loose")], {"loose": 16}),
        ([feature(ALL, label="A"), feature(ring(0, 0, 128, 128), label="empty")], {"A": 16, "empty": 4}),
        ([feature(ALL, label="A"), feature(ring(0, 0, 20, 20), label="speck")], {"A": 16, "speck": 0}),
    ],
    ids=["hole", "twice", "nested", "overlap", "ignored", "unclassified", "loose", "glass", "small"],
)
def test_which_tiles_a_class_gets(out, cut, features, counts):
    assert cut(*features).counts == counts
    assert len(read_csv(out / "labels.csv")) == len(list(out.glob("*/*.png"))) == sum(counts.values())


def test_slides_add_up_and_a_slide_cut_again_replaces_its_own(out, cut):
    cut(feature(ALL, label="Old"))
    cut(feature(ALL, label="Kept"), slide="other/a.svs", group="patient 7", max_per_class=5)
    labels = out / "labels.csv"
    labels.write_text(labels.read_text().replace("patient 7", "patient 8").replace(",", ";"), encoding="utf-8-sig")
    cut(feature(ring(256, 256, 64, 128), label="New"))
    rows = read_csv(labels)
    assert [(row["label"], row["group"]) for row in rows] == [("Kept", "patient 8")] * 5 + [("New", "a")] * 2
    assert {out / row["path"] for row in rows} == set(out.glob("*/*.png"))
    assert not (out / "Old").exists()


def test_class_names_stay_apart_and_inside_the_set(out, cut):
    labels = ["../../up", "Tumor: Positive", "=1+1", ".hidden", "aux", "+ve", "-ve", "Nécrose"]
    cut(*(feature(ring(*corner, 64, 64), label=label) for corner, label in zip(TRUTH, labels, strict=False)))
    for place in (out, out / "labels.csv"):
        data = read_labelled(place)
        assert len(data.classes) == len(data) == len(labels)
        assert {"tumor - positive", "nécrose"} < set(data.classes)
        assert all(path.is_file() and path.resolve().parents[1] == out.resolve() for path in data.paths)
    assert not any(value.startswith(tuple("=+-@")) for row in read_csv(out / "labels.csv") for value in row.values())


@pytest.mark.parametrize(
    ("shape", "code"),
    [
        (feature(ALL), "no_classes"),
        (feature(ring(256, 256, 30, 300), label="A"), "no_tiles"),
        (feature(ring(9000, 0, 300, 300), label="A"), "off_slide"),
    ],
)
def test_annotations_that_give_nothing_leave_the_set_as_it_was(out, cut, shape, code):
    cut(feature(ALL, label="A"))
    before = contents(out)
    assert cut(shape).error.code == code
    assert contents(out) == before


@pytest.mark.parametrize("file", ["labels.csv", "tumor/mine.png"])
def test_another_kind_of_folder_is_left_alone(out, cut, file):
    (out / file).parent.mkdir(parents=True)
    (out / file).write_text("image;class\n")
    before = contents(out)
    with pytest.raises(HistovoteError, match=r"labels\.csv"):
        cut(feature(ALL, label="A"))
    assert contents(out) == before


def test_one_file_cannot_annotate_two_slides(tmp_path, out):
    with pytest.raises(UsageError, match="folder"):
        cut_tiles(["a.svs", "b.svs"], tmp_path / "a.geojson", out, tile_size=64, tile_mpp=0.5)


def test_each_scene_is_cut_by_its_own_file_into_one_group(tmp_path, out):
    scenes = [PIXELS, PIXELS[::-1]]
    with tifffile.TiffWriter(slide := tmp_path / "a.ome.tif", ome=True) as tiff:
        for pixels in scenes:
            tiff.write(
                pixels, tile=(128, 128), photometric="rgb", metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
            )

    def cut(annotations):
        results = cut_tiles(slide, annotations, out, tile_size=64, tile_mpp=0.5)
        return [(each.scene, each.error.code if each.error else each.added) for each in results]

    square = feature(ring(256, 256, 64, 64), label="A")
    assert cut(write_geojson(tmp_path / "a.geojson", square)) == [(1, "no_annotations")]
    assert cut(write_geojson(tmp_path / "a-scene2.geojson", square)) == cut(tmp_path) == [(2, 1)]
    write_geojson(tmp_path / "a-scene1.geojson", square)
    assert cut(tmp_path) == [(1, 1), (2, 1)]
    for row, pixels in zip(read_csv(out / "labels.csv"), scenes, strict=True):
        assert row["group"] == "a"
        assert np.array_equal(Image.open(out / row["path"]), pixels[256:320, 256:320])


def test_a_sparse_tiff_is_counted_from_its_first_stored_tile(tmp_path, out, cut):
    with tifffile.TiffFile(
        write_tiff(tmp_path / "a.tif", PIXELS, tile=(128, 128), compression="zlib"), mode="r+"
    ) as tiff:
        for name in ("TileByteCounts", "TileOffsets"):
            values = np.reshape(tiff.pages.first.tags[name].value, (6, 6))
            values[:2] = values[:, :2] = 0
            tiff.pages.first.tags[name].overwrite(values.ravel().tolist())
    cut(feature(ring(0, 0, 64, 64), label="A"), slide="a.tif")
    assert np.array_equal(Image.open(out / "A/a_x0_y0.png"), PIXELS[256:320, 256:320])
