import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from histovote.errors import InputError
from histovote.imaging.decode import read_image
from histovote.imaging.resample import resize
from histovote.imaging.windows import field_side
from histovote.slides.readers import open as opening
from histovote.slides.readers.find import find_slides
from histovote.slides.readers.open import open_slide
from tests.slides.makers import enlarge, mosaic, reduce, whole, write_ome, write_scn, write_svs, write_tiff

PIXELS = np.ascontiguousarray(mosaic(margin=1)[0][:-7, :-13])


def write_png(path, pixels):
    Image.fromarray(pixels).save(path, dpi=(50_800, 50_800))
    return path


WRITERS = {
    "a.svs": lambda path: write_svs(path, PIXELS, levels=(4,)),
    "a.scn": lambda path: write_scn(path, PIXELS, (300, 200)),
    "a.ome.tif": lambda path: write_ome(path, PIXELS),
    "pyramid.tif": lambda path: write_tiff(path, PIXELS, levels=(2, 4), tile=(64, 48), compression="lzw"),
    "strips.tif": lambda path: write_tiff(path, PIXELS, rowsperstrip=7, compression="zlib", predictor=True),
    "raw.tif": lambda path: write_tiff(path, PIXELS),
    "raw-planes.tif": lambda path: write_tiff(path, np.moveaxis(PIXELS, 2, 0), planarconfig="separate"),
    "planes.tif": lambda path: write_tiff(path, np.moveaxis(PIXELS, 2, 0), planarconfig="separate", tile=(32, 32)),
    "jpeg2000.tif": lambda path: write_tiff(path, PIXELS, tile=(128, 128), compression="jpeg2000"),
    "16-bit.tif": lambda path: write_tiff(path, PIXELS * np.uint16(257), tile=(64, 64)),
    "Größe 1.PNG": lambda path: write_png(path, PIXELS),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_layout_gives_the_same_pixels_and_scale(tmp_path, name):
    height, width = PIXELS.shape[:2]
    with open_slide(WRITERS[name](tmp_path / name), None, 0.5) as slide:
        assert slide.size == (width, height)
        assert slide.mpp == pytest.approx((0.5, 0.5))

        @given(st.integers(0, width - 64), st.integers(0, height - 64))
        def any_tile(x, y):
            assert np.array_equal(slide.tiles([(x, y)], 64, 0.5)[0], PIXELS[y : y + 64, x : x + 64])

        any_tile()
        assert np.array_equal(whole(slide), PIXELS)


@pytest.mark.parametrize("layout", [{"tile": (128, 128)}, {"rowsperstrip": 32}])
def test_jpeg_in_a_tiff_keeps_its_colours(tmp_path, layout):
    path = write_tiff(tmp_path / "a.tif", PIXELS, compression="jpeg", **layout)
    with open_slide(path, None, 0.5) as slide:
        assert np.array_equal(whole(slide), tifffile.imread(path))


@pytest.mark.parametrize("write", [write_svs, write_ome, lambda *a, **k: write_tiff(*a, tile=(128, 128), **k)])
@pytest.mark.parametrize(("tile_mpp", "level"), [(0.25, 0), (0.45, 0), (0.495, 1), (0.9, 1), (1.0, 2), (8.0, 2)])
def test_the_coarsest_level_with_enough_detail_is_read(tmp_path, write, tile_mpp, level):
    with open_slide(write(tmp_path / "a.tif", PIXELS, mpp=0.25, levels=(2, 4)), None, tile_mpp) as slide:
        assert slide.level_for(tile_mpp) is slide.levels[level]


@pytest.mark.parametrize("colours", [{}, {"compressionargs": {"outcolorspace": "rgb"}}])
def test_jpeg_tiles_give_the_levels_that_a_pyramid_lacks(tmp_path, colours):
    pixels = resize(PIXELS[:300, :360], 1200, 1440)
    path = write_svs(tmp_path / "a.svs", pixels, 0.25, levels=(8,), compression="jpeg", **colours)
    check_against_openslide(path, [1, 2, 4, 8, 16, 32, 64])


def test_a_real_aperio_slide_reads_as_in_openslide(real_data):
    check_against_openslide(real_data / "slides/cmu-1-small-region.svs", [1, 2, 4, 8])


def check_against_openslide(path, downsamples):
    with open_slide(path, None, 0.5) as slide, openslide.OpenSlide(path) as reference:
        assert [level.downsample for level in slide.levels] == downsamples
        expected = np.asarray(reference.read_region((200, 400), 0, (1000, 800)).convert("RGB"))
        assert np.array_equal(slide.levels[0].read((200, 400, 1000, 800)), expected)
        for level, times in ((1, 2), (2, 4)):
            reduced = slide.levels[level].read(tuple(side // times for side in (200, 400, 1000, 800)))
            assert np.abs(reduced.astype(int) - reduce(expected, times)).mean() < 1


@pytest.mark.parametrize("mpp", [0.244, 0.25, 0.253, 0.23, 0.124])
@pytest.mark.parametrize("corner", [300, 301])
def test_a_tile_from_a_coarser_level_shows_nothing_outside_its_box(tmp_path, mpp, corner):
    side, pixels = field_side(150, 0.495, mpp), np.zeros((1024, 1024, 3), np.uint8)
    pixels[corner : corner + side, corner : corner + side] = 200
    with open_slide(write_tiff(tmp_path / "a.tif", pixels, mpp, levels=(2,), tile=(256, 256)), None, 0.495) as slide:
        assert slide.level_for(0.495).downsample == 2
        assert np.array_equal(slide.tiles([(corner, corner)], 150, 0.495)[0], np.full((150, 150, 3), 200))


def test_a_view_has_no_seams_between_blocks(tmp_path):
    pixels = mosaic(2, 20, margin=1)[0]
    with open_slide(write_tiff(tmp_path / "a.tif", enlarge(pixels, 4), mpp=0.125), None, 0.5) as slide:
        view = whole(slide, 4)
    expected = Image.fromarray(enlarge(pixels, 4)).resize(pixels.shape[1::-1], Image.Resampling.BICUBIC)
    assert np.abs(view.astype(int) - expected).mean() < 0.1


def test_transparent_areas_are_white(tmp_path):
    rgba = np.dstack([PIXELS, np.full(PIXELS.shape[:2], 255, np.uint8)])
    rgba[:100] = 0
    for path in write_png(tmp_path / "a.png", rgba), write_tiff(tmp_path / "a.tif", rgba, extrasamples=["unassalpha"]):
        with open_slide(path, None, 0.5) as slide:
            tile = slide.tiles([(64, 64)], 64, 0.5)[0]
        assert (tile[:36] == 255).all()
        assert np.array_equal(tile[36:], PIXELS[100:128, 64:128])
    with open_slide(write_scn(tmp_path / "a.scn", PIXELS, (300, 200)), None, 0.5) as slide:
        assert (slide.levels[0].read((0, 0, 64, 64)) == 255).all()


@pytest.mark.parametrize(
    ("name", "write", "code"),
    [
        ("none.svs", lambda path: write_svs(path, PIXELS, mpp=None), "no_mpp"),
        ("zero.svs", lambda path: write_svs(path, PIXELS, mpp=0), "no_mpp"),
        ("huge.svs", lambda path: write_svs(path, PIXELS, mpp=1000), "no_mpp"),
        ("tiny.svs", lambda path: write_svs(path, PIXELS, mpp=0.00025), "no_mpp"),
        ("long.svs", lambda path: write_svs(path, np.zeros((8, 130_000, 3), np.uint8), mpp=2), "too_large"),
        ("coarse.svs", lambda path: write_svs(path, PIXELS, mpp=10), "too_coarse"),
        ("72-dpi.tif", lambda path: write_tiff(path, PIXELS, mpp=25400 / 72, tile=(64, 64)), "no_mpp"),
        ("plain.jpg", lambda path: Image.fromarray(PIXELS).save(path), "no_mpp"),
    ],
)
def test_a_missing_or_absurd_scale_points_to_the_option(tmp_path, name, write, code):
    write(tmp_path / name)
    with pytest.raises(InputError, match="mpp=") as caught, open_slide(tmp_path / name, None, 0.5):
        pass
    assert (caught.value.code, caught.value.option) == (code, "mpp")
    with open_slide(tmp_path / name, 0.25, 0.5) as slide:
        assert slide.mpp == (0.25, 0.25)


def zero_the_middle(data):
    return data[: len(data) // 3] + bytes(len(data) // 3) + data[2 * (len(data) // 3) :]


@pytest.mark.parametrize("downsample", [1, 2])
def test_damaged_jpeg_tiles_are_an_error(tmp_path, downsample):
    path = write_svs(tmp_path / "a.svs", PIXELS, compression="jpeg")
    path.write_bytes(zero_the_middle(path.read_bytes()))
    with pytest.raises(InputError, match="corrupt"), open_slide(path, None, 0.5) as slide:
        whole(slide, downsample)


@pytest.mark.parametrize("name", ["a.svs", "pyramid.tif", "strips.tif", "Größe 1.PNG"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: b"<html>",
        lambda data: data[:20],
        lambda data: data[: len(data) // 2],
        zero_the_middle,
    ],
)
def test_a_corrupt_file_does_not_point_to_the_option(tmp_path, name, damage):
    path = WRITERS[name](tmp_path / name)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError) as caught, open_slide(path, None, 0.5) as slide:
        whole(slide)
    assert caught.value.code in {"corrupt_slide", "corrupt", "truncated", "empty", "not_an_image"}
    assert "mpp=" not in caught.value.message


def test_a_damaged_size_is_refused_at_once(tmp_path):
    path = write_tiff(tmp_path / "a.tif", PIXELS, tile=(64, 64), compression="zlib")
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages.first.tags["ImageWidth"].overwrite(2**30)
    with pytest.raises(InputError, match="corrupt"), open_slide(path, None, 0.5):
        pass


def test_a_colour_profile_is_undone_as_for_a_tile(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    path = write_tiff(tmp_path / "a.tif", PIXELS, iccprofile=swapped)
    with open_slide(path, None, 0.5) as slide:
        tile = slide.tiles([(64, 64)], 64, 0.5)[0]
    assert np.array_equal(tile, read_image(path).pixels[64:128, 64:128])
    assert not np.array_equal(tile, PIXELS[64:128, 64:128])


def test_a_header_that_crashes_openslide_is_only_an_error(tmp_path):
    path = write_scn(tmp_path / "a.scn", PIXELS, (300, 200))
    path.write_bytes(path.read_bytes().replace(b"objective>", b"objectivX>"))
    with pytest.raises(InputError, match="corrupt"), open_slide(path, None, 0.5):
        pass


def test_only_images_that_are_decoded_whole_have_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "MAX_PLAIN_PIXELS", 10_000)
    with (
        pytest.raises(InputError, match="tiled RGB TIFF"),
        open_slide(write_png(tmp_path / "a.png", PIXELS), 0.5, 0.5),
    ):
        pass
    with open_slide(write_tiff(tmp_path / "a.tif", PIXELS), None, 0.5) as slide:
        assert slide.size == PIXELS.shape[1::-1]


def test_folders_give_their_slides_once(tmp_path):
    for name in ("b.SVS", "deep/a.ndpi", "a.map.png", "._b.svs", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_slides([tmp_path, tmp_path / "deep/../b.SVS"]) == [tmp_path / "b.SVS", tmp_path / "deep/a.ndpi"]
    (tmp_path / "none").mkdir()
    with pytest.raises(InputError, match="holds no slides"):
        find_slides(tmp_path / "none")


def test_the_files_of_a_dicom_series_are_one_slide(real_data):
    (path,) = find_slides(sorted((real_data / "slides/openslide").glob("*.dcm")))
    with open_slide(path, None, 0.5) as slide:
        assert slide.mpp == pytest.approx((0.499, 0.499))
        assert whole(slide).shape == (16, 16, 3)
