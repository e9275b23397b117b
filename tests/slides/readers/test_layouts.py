"""Files whose layout can mislead. Each must give its tissue's answers in the right places, or name the cause."""

import shutil
import zlib

import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image

from histovote.slides import scan_slides
from tests.slides.makers import (
    GLASS,
    enlarge,
    feature,
    labels_of,
    mosaic,
    read_csv,
    reduce,
    ring,
    write_geojson,
    write_images,
    write_levels,
    write_svs,
    write_tiff,
)

PIXELS, TRUTH = mosaic()
OTHER, OTHER_TRUTH = mosaic(5, 3, seed=1)
# The tissue lies far from the corner, where a wrong scale moves it most.
FAR = np.pad(PIXELS, ((1344, 30), (1728, 10), (0, 0)), constant_values=GLASS)
FAR_TRUTH = {(x + 1728, y + 1344): name for (x, y), name in TRUTH.items()}
PHOTO = np.asarray(Image.fromarray(mosaic(seed=5, margin=0)[0]).resize((900, 300)))


@pytest.fixture
def scan(tmp_path, model):
    def scan(path, **settings):
        results = scan_slides(path, tmp_path / "out", model=model, **settings)
        return {each.name: each.error or labels_of(tmp_path / "out", each.name) for each in results}

    return scan


def padded(pixels, step, fill):
    return np.pad(pixels, [(0, -side % step) for side in pixels.shape[:2]] + [(0, 0)], constant_values=fill)


@pytest.mark.parametrize(
    ("downsamples", "step", "fill", "layout"),
    [
        ((4, 16), 128, GLASS, {}),
        ((4, 16), 128, 0, {"compression": "jpeg"}),
        ((2, 4, 8, 16), 256, 255, {}),
        ((16,), 16, GLASS, {}),
        ((4, 16), 128, GLASS, {"subfiletype": 0}),
        ((4, 16), 128, GLASS, {"description": "Aperio Image Library\nsynthetic|MPP = 0.5", "subfiletype": 0}),
    ],
)
def test_levels_that_are_filled_out_are_used_at_their_true_scale(tmp_path, model, downsamples, step, fill, layout):
    levels = [padded(reduce(FAR, times), step, fill) for times in downsamples]
    (result,) = scan_slides(write_levels(tmp_path / "a.tif", FAR, *levels, **layout), tmp_path, model=model)
    assert labels_of(tmp_path, "a").items() >= FAR_TRUTH.items()
    assert result.summary.tiles <= len(FAR_TRUTH) + 1  # JPEG's fringe is as wide as one of these small tiles.
    assert result.summary.geometry.mismatched_levels == 0


@pytest.mark.parametrize(
    "spoil", [np.flipud, lambda level: np.full_like(level, GLASS), lambda level: np.roll(level, -40, 1)]
)
def test_a_level_that_shows_something_else_is_not_used(tmp_path, scan, spoil):
    assert scan(write_levels(tmp_path / "a.tif", FAR, spoil(reduce(FAR, 4)))) == {"a": FAR_TRUTH}


def test_tissue_that_only_the_overview_has_is_an_error(tmp_path, scan):
    path = write_levels(tmp_path / "a.tif", np.full_like(FAR, GLASS), reduce(FAR, 4))
    assert "full-size image lacks" in scan(path)["a"].message


@pytest.mark.parametrize("ome", [True, False])
def test_each_scene_is_scanned_and_has_a_row(tmp_path, scan, ome):
    path = write_images(tmp_path / "a.tif", (PIXELS, 0.5, "one"), (OTHER, 0.5, "two"), (PHOTO, 8, "x"), ome=ome)
    assert scan(path) == scan(path) == {"a-scene1": TRUTH, "a-scene2": OTHER_TRUTH}
    assert [row["slide"] for row in read_csv(tmp_path / "out/cohort.csv")] == ["a-scene1", "a-scene2"]
    write_images(path, (PIXELS, 0.5, "one"))
    scan(path)
    assert [row["slide"] for row in read_csv(tmp_path / "out/cohort.csv")] == ["a"]


def test_scenes_of_one_size_or_shape_are_not_taken_for_planes_or_levels(tmp_path, scan):
    twin, twin_truth = mosaic(seed=2)
    large, large_truth = mosaic(6, 8, margin=4, seed=3)
    path = write_images(tmp_path / "a.ome.tif", (large, 0.5, ""), (PIXELS, 0.5, ""), (twin, 0.5, ""))
    assert list(scan(path).values()) == [large_truth, TRUTH, twin_truth]


def test_each_scene_takes_its_own_annotations(tmp_path, scan):
    path = write_images(tmp_path / "a.ome.tif", (PIXELS, 0.5, ""), (OTHER, 0.5, ""))
    file = write_geojson(tmp_path / "regions/a-scene2.geojson", feature(ring(128, 128, 64, 64)))
    assert "coordinates of its own" in scan(path, region=file)["a-scene1"].message
    assert list(scan(path, region=file.parent)["a-scene2"]) == [(128, 128)]


@pytest.mark.parametrize(
    ("other", "ome"),
    [
        ((PHOTO, 2.0, "Image 0"), True),
        ((PHOTO, 2.0, ""), False),
        ((PHOTO, 1.0, "overview"), True),
        ((PHOTO, None, "a.vsi - label image"), True),
        ((PHOTO[:, :600], None, "macro image"), True),
        ((PHOTO[:, :600], 0.5, "label"), True),
        ((reduce(PIXELS, 2), 0.5, "resolution 2"), True),
    ],
)
@pytest.mark.parametrize(("order", "mpp"), [(1, 0.5), (-1, None)])
def test_an_overview_or_a_label_is_not_scanned(tmp_path, scan, other, ome, order, mpp):
    path = write_images(tmp_path / "a.tif", *[other, (PIXELS, 0.5, "scan")][::order], ome=ome)
    assert scan(path, mpp=mpp) == {"a": TRUTH}


def test_a_10x_overview_of_a_40x_scan_is_not_scanned(tmp_path, scan):
    path = write_images(tmp_path / "a.ome.tif", (PHOTO, 1.0, "Image 0"), (enlarge(PIXELS, 2), 0.25, "Image 1"))
    assert list(scan(path)) == ["a"]


def test_images_that_cannot_be_told_apart_are_refused(tmp_path, scan):
    path = write_images(tmp_path / "a.ome.tif", (PHOTO, None, ""), (PIXELS, None, ""))
    assert "can't be told from an overview" in scan(path, mpp=0.5)["a"].message


def test_scenes_that_cannot_be_read_are_not_dropped_without_a_word(tmp_path, scan):
    images = [(pixels * np.uint32(257), 0.5, "") for pixels in (FAR[1000:, 1500:], PIXELS)]
    assert "holds 2 images" in scan(write_images(tmp_path / "a.ome.tif", *images))["a"].message


def test_a_sparse_tiff_has_the_origin_that_openslide_gives_it(tmp_path, model):
    pixels = padded(FAR, 128, GLASS)
    corners = [(top, left) for top in range(0, len(pixels), 128) for left in range(0, pixels.shape[1], 128)]
    tiles = (
        zlib.compress(pixels[y : y + 128, x : x + 128].tobytes()) if y >= 1280 and x >= 1664 else b""
        for y, x in corners
    )
    path = write_tiff(tmp_path / "a.tif", tiles, tile=(128, 128), shape=pixels.shape, dtype="u1", compression="zlib")
    region = write_geojson(tmp_path / "r.geojson", feature(ring(192, 192, 64, 64)))
    (result,) = scan_slides(path, tmp_path, model=model, region=region)
    with openslide.OpenSlide(path) as slide:
        bounds = [int(slide.properties[f"openslide.bounds-{name}"]) for name in ("x", "y", "width", "height")]
    assert [*result.summary.geometry.origin, *result.summary.geometry.size] == bounds
    assert labels_of(tmp_path, "a") == {(1856, 1472): TRUTH[128, 128]}


def write_planes(path, pixels, names=("Red", "Green", "Blue"), **layout):
    """As raw2ometiff writes: a grey page for each channel, with its levels below it."""
    metadata = {"axes": "CYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, "Channel": {"Name": list(names)}}
    layout = {"tile": (256, 256), "photometric": "minisblack", "compression": "lzw", **layout}
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(np.moveaxis(pixels, 2, 0), subifds=1, metadata=metadata, **layout)
        tiff.write(np.moveaxis(reduce(pixels, 2), 2, 0), subfiletype=1, **layout)
    return path


@pytest.mark.parametrize(
    ("order", "layout"), [(1, {}), (-1, {}), (1, {"compression": "jpeg"}), (1, {"compression": "jpeg2000"})]
)
def test_three_planes_are_read_piece_by_piece(tmp_path, scan, monkeypatch, order, layout):
    monkeypatch.setattr("histovote.slides.readers.open.MAX_PLAIN_PIXELS", 1000)
    names = ["Red", "Green", "Blue"][::order]
    assert scan(write_planes(tmp_path / "a.ome.tif", PIXELS[..., ::order].copy(), names, **layout)) == {"a": TRUTH}


@pytest.mark.parametrize(("pixels", "names"), [(PIXELS, ("DAPI", "FITC", "Cy5")), (255 - PIXELS, "123")])
def test_fluorescence_in_three_planes_is_refused(tmp_path, scan, pixels, names):
    assert scan(write_planes(tmp_path / "a.ome.tif", pixels, names))["a"].code == "multi_channel"


def broken_xml(path):
    data = write_images(path, (PIXELS, 0.5, "H-E")).read_bytes()
    path.write_bytes(data.replace(b"H-E", b"H&E"))


def scale_in_words(path):
    write_images(path, (PIXELS, "half", ""))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.tif", broken_xml),
        ("a.tif", scale_in_words),
        ("a.tif", lambda path: tifffile.imwrite(path, PIXELS, tile=(64, 64), resolution=(2e4, 2e3), resolutionunit=3)),
        ("a.png", lambda path: Image.fromarray(PIXELS).save(path, dpi=(50_800, 5_080))),
    ],
)
def test_a_bad_scale_fails_alone_and_mpp_replaces_it(tmp_path, scan, name, write):
    write(tmp_path / name)
    results = scan([tmp_path / name, write_svs(tmp_path / "b.svs", PIXELS)])
    assert "mpp" in results["a"].message
    assert results["b"] == TRUTH
    assert scan(tmp_path / name, mpp=0.5) == {"a": TRUTH}


def test_a_folder_gives_its_avs_slides(tmp_path, scan):
    assert scan(write_svs(tmp_path / "in/a.avs", PIXELS).parent) == {"a": TRUTH}


@pytest.mark.parametrize("names", [("IM0001", "IM0002"), ("1.2.840.5", "1.2.840.6"), ("a.IMA", "b.dcm")])
def test_a_dicom_series_is_one_slide_whatever_its_files_are_called(tmp_path, scan, real_data, names):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/README").write_text("no slide")
    for number, name in enumerate(names):
        shutil.copy(real_data / f"slides/openslide/boxes_{number}.dcm", tmp_path / "in" / name)
    assert scan(tmp_path / "in") == scan(sorted((tmp_path / "in").glob("[!R]*"))) == {names[0].removesuffix(".IMA"): {}}
