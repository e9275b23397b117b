import io

import imagecodecs
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps

from histovote.imaging.decode import read_header, read_image
from tests.imaging.writers import TILE, gap, pillow, tiff

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
ADOBE = imagecodecs.cms_profile("adobergb")
IN_ADOBE = imagecodecs.cms_transform(TILE, SRGB, ADOBE, colorspace="rgb", outcolorspace="rgb")
OPTIONS = {"PNG": {}, "TIFF": {}, "WEBP": {"lossless": True}, "JPEG": {"quality": 100, "subsampling": 0}}


@pytest.mark.parametrize("kind", OPTIONS)
def test_a_colour_space_is_brought_to_srgb(kind):
    assert gap(IN_ADOBE, TILE) > 3
    assert gap(read_image(pillow(kind, IN_ADOBE, icc_profile=ADOBE, **OPTIONS[kind])).pixels, TILE) < 1


@pytest.mark.parametrize(
    "profile", [SRGB, ADOBE[:12] + b"scnr" + ADOBE[16:], b"not a profile"], ids=["srgb", "scanner", "broken"]
)
def test_other_profiles_change_nothing(profile):
    np.testing.assert_array_equal(read_image(pillow("PNG", icc_profile=profile)).pixels, TILE)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", [*OPTIONS, "ycbcr"])
def test_pixels_are_turned_as_a_viewer_turns_them(kind, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    shown = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(pillow("PNG", exif=exif)))))
    if kind == "ycbcr":
        samples = np.asarray(Image.fromarray(TILE).convert("YCbCr"))
        data = tiff(samples, photometric="ycbcr", subsampling=(1, 1), extratags=[(274, "H", 1, orientation)])
    else:
        data = pillow(kind, exif=exif, **OPTIONS[kind])
        assert gap(read_image(Image.open(io.BytesIO(data))).pixels, shown) < 2
    assert gap(read_image(data).pixels, shown) < 2
    assert read_header(data).size == shown.shape[:2]


def test_broken_exif_is_ignored():
    np.testing.assert_array_equal(read_image(pillow("PNG", exif=b"Exif\0\0nonsense")).pixels, TILE)
