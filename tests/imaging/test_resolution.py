import io

import pytest
from PIL import Image

from histovote.errors import InputError
from histovote.imaging.decode import read_image
from tests.imaging.writers import TILE, imagej, ome, pages, pillow, retag, tiff

APERIO = "Aperio Image Library v12\r\n64x48 JPEG/RGB Q=70|AppMag = 40|MPP = {}|Left = 25.6"

QUARTER_MICRON = {
    "tiff-cm": tiff(resolution=(40000, 40000), resolutionunit="centimeter"),
    "tiff-inch": tiff(resolution=(101600, 101600), resolutionunit="inch"),
    "tiff-tiled": tiff(resolution=(40000, 40000), resolutionunit="centimeter", tile=(16, 16)),
    "ome": ome(TILE, "YXS", PhysicalSizeX=0.25, PhysicalSizeY=0.25),
    "ome-x-only": ome(TILE, "YXS", PhysicalSizeX=0.25),
    "ome-nm": ome(TILE, "YXS", PhysicalSizeX=250, PhysicalSizeXUnit="nm", PhysicalSizeY=250, PhysicalSizeYUnit="nm"),
    "ome-micro-sign": ome(TILE, "YXS", PhysicalSizeX=0.25, PhysicalSizeXUnit="µm"),
    "ome-after-label": pages(
        (TILE[:16, :16], {"metadata": {"PhysicalSizeX": 9.0}}), (TILE, {"metadata": {"PhysicalSizeX": 0.25}}), ome=True
    ),
    **{f"imagej-{unit}": imagej(TILE, "YXS", (4, 4), unit=unit) for unit in ("micron", "um", "\\u00B5m")},
    "imagej-mm": imagej(TILE, "YXS", (4000, 4000), unit="mm"),
    "aperio": tiff(description=APERIO.format("0.2500"), metadata=None, resolution=(96, 96)),
    "aperio-comma": tiff(description=APERIO.format("0,25"), metadata=None),
    **{kind: pillow(kind, dpi=(101600, 101600)) for kind in ("PNG", "BMP")},
}


@pytest.mark.parametrize("name", QUARTER_MICRON)
def test_a_stated_scale_is_found(name):
    assert read_image(QUARTER_MICRON[name]).mpp == pytest.approx(0.25)


def test_jpeg_density_is_a_scale():
    assert read_image(pillow("JPEG", dpi=(50800, 50800))).mpp == pytest.approx(0.5)


@pytest.mark.parametrize("name", ["tiff-cm", "ome-micro-sign", "imagej-micron", "aperio", "PNG"])
def test_a_pillow_image_keeps_its_scale_until_it_is_resized(name):
    image = Image.open(io.BytesIO(QUARTER_MICRON[name]))
    image.load()
    assert read_image(image).mpp == pytest.approx(0.25)
    assert read_image(image.resize((32, 24))).mpp is None


@pytest.mark.parametrize("dpi", [1, 25.4, 72, 96, 144, 300, 600, 1200, 2400, 4800, 9600])
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "BMP"])
def test_a_screen_or_print_resolution_is_no_scale(kind, dpi):
    assert read_image(pillow(kind, dpi=(dpi, dpi))).mpp is None


NO_SCALE = {
    "no-unit": tiff(resolution=(40000, 40000), resolutionunit="none"),
    "zero": retag(tiff(resolutionunit="inch", resolution=(1, 1)), XResolution=(0, 0), YResolution=(0, 0)),
    "ome-from-72-dpi": ome(TILE, "YXS", PhysicalSizeX=352.7778, PhysicalSizeY=352.7778),
    "ome-in-pixels": ome(TILE, "YXS", PhysicalSizeX=1, PhysicalSizeXUnit="pixel"),
    "ome-nan": ome(TILE, "YXS", PhysicalSizeX="NaN"),
    "imagej-inch": imagej(TILE, "YXS", (110, 110), unit="inch"),
    "imagej-uncalibrated": imagej(TILE, "YXS"),
}


@pytest.mark.parametrize("name", NO_SCALE)
def test_a_placeholder_is_no_scale(name):
    assert read_image(NO_SCALE[name]).mpp is None


def test_an_overview_keeps_its_coarse_scale():
    assert read_image(ome(TILE, "YXS", PhysicalSizeX=32.0)).mpp == 32


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (tiff(resolution=(20000, 40000), resolutionunit=3), "non_square_pixels"),
        (pillow("PNG", dpi=(50800, 101600)), "non_square_pixels"),
        (ome(PhysicalSizeX=0.5, PhysicalSizeY=0.25), "non_square_pixels"),
        (tiff(description="<OME><Image</OME>", metadata=None), "corrupt"),
        (ome(TILE, "YXS", PhysicalSizeX=0.25).replace(b'"0.25"', b'"0,25"'), "corrupt"),
    ],
    ids=["tags", "png", "ome", "xml", "number"],
)
def test_a_given_mpp_replaces_a_bad_scale(data, code):
    with pytest.raises(InputError, match="mpp") as caught:
        read_image(data)
    assert caught.value.code == code
    picture = read_image(data, mpp=0.3)
    assert (picture.mpp, picture.pixels.tobytes()) == (0.3, TILE.tobytes())
