"""Slides whose pixels are stored unusually. Each must give the tissue's own colours and area, or name the cause."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from histovote.errors import InputError
from histovote.imaging.decode import read_image
from histovote.imaging.to_rgb import is_ycbcr
from histovote.slides.readers.open import open_slide
from histovote.slides.tiling import tile_slide
from tests.slides.makers import mosaic, whole, write_svs, write_tiff

PIXELS, TRUTH = mosaic()
TILED = {"tile": (128, 128)}


def ycbcr(pixels):
    return np.asarray(Image.fromarray(pixels).convert("YCbCr"))


def read(path):
    with open_slide(path, None, 0.5) as slide:
        return whole(slide).astype(int)


@pytest.mark.parametrize("pixels", [PIXELS, mosaic(margin=0)[0]], ids=["with-glass", "all-tissue"])
@pytest.mark.parametrize(
    "write",
    [
        lambda path, pixels: write_tiff(path, pixels, compression=33003, **TILED),
        lambda path, pixels: write_tiff(path, pixels, levels=(2,), compression="lzw", **TILED),
        write_svs,
    ],
)
def test_ycbcr_under_the_label_rgb_is_converted(tmp_path, write, pixels):
    assert np.abs(read(write(tmp_path / "a.tif", ycbcr(pixels))) - pixels).mean() < 2


def test_ycbcr_in_a_single_image_is_converted_too(tmp_path):
    path = write_tiff(tmp_path / "a.tif", ycbcr(PIXELS), compression=33003, **TILED)
    assert np.abs(read_image(path).pixels.astype(int) - PIXELS).mean() < 2


def test_no_real_tile_is_taken_for_ycbcr(real_data):
    for folder in ("kather2016", "panda", "nct_crc"):
        paths = sorted(path for path in (real_data / folder).rglob("*") if path.suffix in (".webp", ".png", ".jpg"))
        assert not any(is_ycbcr(read_image(path).pixels) for path in paths[::20])


@pytest.mark.parametrize(
    "pixels",
    [
        np.asarray(Image.frombytes("YCbCr", PIXELS.shape[1::-1], PIXELS.tobytes()).convert("RGB")),
        ycbcr(PIXELS)[..., [1, 0, 2]],
        255 - PIXELS,
    ],
    ids=["rgb-as-ycbcr", "other-order", "inverted"],
)
def test_other_wrong_colours_are_an_error_and_never_no_tissue(tmp_path, pixels):
    path = write_tiff(tmp_path / "a.tif", np.pad(pixels, ((0, 500), (0, 500), (0, 0)), "edge"), **TILED)
    with pytest.raises(InputError, match="colours"), open_slide(path, None, 0.5) as slide:
        tile_slide(slide, 64, 0.5)


@pytest.mark.parametrize(
    ("samples", "layout"),
    [
        (PIXELS * np.uint16(257), {"compression": "jpeg2000", **TILED}),
        (PIXELS * np.uint16(16), {"compression": "zstd", **TILED}),
        ((PIXELS * np.uint16(257)).astype(">u2"), {}),
        (PIXELS * np.float32(1 / 255), {"compression": "zlib", **TILED}),
        (PIXELS, {"compression": "png", **TILED}),
        (PIXELS, {"compression": "jpegxl", "compressionargs": {"lossless": True, "effort": 1}, **TILED}),
        (PIXELS, {"compression": "jpeg2000", "description": "Aperio Image Library\n|MPP = 0.5", **TILED}),
        (np.dstack([PIXELS, PIXELS[..., 0]]), {"extrasamples": ["unspecified"], **TILED}),
    ],
)
def test_any_depth_and_compression_is_read_piece_by_piece(tmp_path, monkeypatch, samples, layout):
    if layout.get("compression") == "jpegxl" and not imagecodecs.JPEGXL.available:
        pytest.skip("This build of imagecodecs lacks JPEG XL")
    monkeypatch.setattr("histovote.slides.readers.open.MAX_PLAIN_PIXELS", 1000)
    assert np.array_equal(read(write_tiff(tmp_path / "a.tif", samples, **layout)), PIXELS)


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif", "a.png"])
@pytest.mark.parametrize(("across", "down"), [(1, 2), (2, 1)])
@pytest.mark.parametrize("given", [False, True])
def test_oblong_pixels_give_the_same_tiles(tmp_path, name, across, down, given):
    image, path = Image.fromarray(PIXELS).reduce((across, down)), tmp_path / name
    if name == "a.png":
        image.save(path, dpi=(50_800 / across, 50_800 / down))
    elif name == "a.tif":
        tifffile.imwrite(path, np.asarray(image), resolution=(2e4 / across, 2e4 / down), resolutionunit=3, **TILED)
    else:
        tifffile.imwrite(path, np.asarray(image), metadata={"PhysicalSizeX": across / 2, "PhysicalSizeY": down / 2})
    with open_slide(path, across / 2 if given else None, 0.5) as slide:
        boxes = tile_slide(slide, 64, 0.5).boxes * [across, down, across, down]
    assert sorted(boxes.tolist()) == sorted([x, y, 64, 64] for x, y in TRUTH)


@pytest.mark.parametrize(
    "name",
    [
        *("ycbcr_jpeg.dcm", "ycbcr_jpeg2000.dcm", "ycbcr_jpeg2000.tif"),
        *("tall_pixels.tif", "sixteen_bits.ome.tif", "bubble.tif", "coverslip.tif"),
    ],
)
def test_real_slides_give_the_tiles_of_their_control(real_data, name):
    def mean_colours(name):
        with open_slide(real_data.parent / "faults/slides" / name, None, 0.495) as slide:
            return tile_slide(slide, 150, 0.495).read(slice(None)).mean((1, 2))

    np.testing.assert_allclose(mean_colours(name), mean_colours("control.tif"), atol=3)
