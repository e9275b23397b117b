import gc
import io
import struct
import sys
import tracemalloc

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from histovote.errors import InputError
from histovote.imaging.decode import read_header, read_image
from tests.imaging.writers import DEEP, PLANES, TILE, imagej, ome, pages, pillow, png_claiming, retag, tiff, with_alpha

GREY = TILE[..., 1]
FIVE = np.stack([GREY] * 5)
FRAMES = {"save_all": True, "append_images": [Image.fromarray(255 - TILE)]}
KINDS = ("PNG", "JPEG", "BMP", "JPEG2000", "TIFF")


def refusal(source, **options):
    with pytest.raises(InputError) as caught:
        read_image(source, **options)
    return caught.value


def patched(data, marker, skip, new):
    place = data.index(marker) + skip
    return data[:place] + new + data[place + len(new) :]


def jpeg_claiming(side, data=None):
    return patched(data or pillow("JPEG"), b"\xff\xc0\0\x11", 5, struct.pack(">HH", side, side))


REFUSED = {
    "empty": (b"", "empty", "0 bytes"),
    "text": (b"BMI of each patient\n", "not_an_image", "PNG"),
    "pdf": (b"%PDF-1.7", "not_an_image", "PDF"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1", "not_an_image", "LFS"),
    "list": (TILE.tolist(), "not_an_image", "not list"),
    "gif": (pillow("GIF"), "unsupported_format", "GIF"),
    "dicom": (bytes(128) + b"DICM", "unsupported_format", "histovote slide"),
    "bayer": (retag(tiff(GREY), PhotometricInterpretation=32803), "unsupported_format", "CFA"),
    "compression": (retag(tiff(), Compression=12345), "unsupported_format", "12345"),
    **{f"tiny-{kind}": (pillow(kind, TILE[:1, :1]), "too_small", "1 x 1") for kind in (*KINDS, "WEBP")},
    "sliver": (TILE[:, :9], "too_small", "9 x 48"),
    **{f"grey-{kind}": (pillow(kind, GREY), "greyscale", "colour") for kind in KINDS},
    "grey-16": (pillow("PNG", DEEP[..., 1]), "greyscale", "colour"),
    "grey-alpha": (pillow("PNG", Image.fromarray(GREY).convert("LA")), "greyscale", "colour"),
    "grey-alpha-tiff": (pillow("TIFF", Image.fromarray(GREY).convert("LA")), "greyscale", "colour"),
    "bilevel-fax": (pillow("TIFF", GREY > 128, compression="group4"), "greyscale", "colour"),
    "grey-array": (GREY, "greyscale", "colour"),
    "grey-column": (GREY[..., None], "greyscale", "colour"),
    "grey-pillow": (Image.fromarray(GREY), "greyscale", "colour"),
    "five-samples": (tiff(FIVE, photometric="minisblack", planarconfig="separate"), "multi_channel", "5 channels"),
    "four-bands": (tiff(FIVE[:4], photometric="minisblack", planarconfig="separate"), "multi_channel", "4 channels"),
    "five-ome": (ome(FIVE), "multi_channel", "5 channels"),
    "two-imagej": (imagej(FIVE[:2]), "multi_channel", "2 channels"),
    "five-array": (FIVE, "multi_channel", "5 channels"),
    "five-jp2": (imagecodecs.jpeg2k_encode(np.dstack(FIVE), planar=False), "multi_channel", "5 channels"),
    "dyes": (ome(Channel={"Name": ["DAPI", "FITC", "Cy5"]}), "multi_channel", "DAPI"),
    "dark-field": (imagej(PLANES // 16), "multi_channel", "dark field"),
    "rgb-pages": (tiff(np.stack([TILE] * 4)), "z_stack", "4 pages"),
    "three-grey-pages": (tiff(PLANES, photometric="minisblack"), "z_stack", "3 pages"),
    "ome-z": (ome(axes="ZYX"), "z_stack", "3 pages"),
    "ome-z-of-channels": (ome(np.stack([PLANES] * 2), "ZCYX"), "z_stack", "6 pages"),
    "imagej-z": (imagej(axes="ZYX"), "z_stack", "3 planes"),
    "imagej-one-directory": (tiff(np.stack([TILE] * 4), imagej=True, truncate=True), "z_stack", "4 planes"),
    "volume": (tiff(np.stack([TILE] * 4), volumetric=True), "z_stack", "4 planes"),
    "two-images": (pages((TILE, {}), (TILE[:40], {})), "z_stack", "2 pages"),
    "long-series": (tiff(np.stack([TILE] * 99)), "z_stack", "over 64"),
    **{f"animated-{kind}": (pillow(kind, **FRAMES), "animated", "2 frames") for kind in ("PNG", "WEBP")},
    "nan": (with_alpha(TILE / 255, np.nan), "bad_pixels", "NaN"),
    "standardised": ((TILE / 255 - 0.45) / 0.22, "bad_pixels", "standardised"),
    "minus-one-to-one": (TILE / 127.5 - 1, "bad_pixels", "standardised"),
    "negative": (TILE.astype(int) - 128, "bad_pixels", "run from -"),
    "flags": (TILE > 128, "bad_pixels", "bool"),
    "batch": (np.stack([TILE] * 2), "bad_pixels", "as a list"),
    "oblong-pixels": (tiff(resolution=(20000, 40000), resolutionunit=3), "non_square_pixels", "0.5 x 0.25"),
    "bad-png": (patched(pillow("PNG"), b"IDAT", 100, b"damage"), "corrupt", "PNG"),
    "endless-scans": (pillow("JPEG")[:-2] + b"\xff\xda" * 500 + b"\xff\xd9", "too_large", "scans"),
    "huge-tile": (retag(tiff(tile=(64, 64)), TileWidth=2**15, TileLength=2**15), "corrupt", "far larger"),
    "huge-strip": (jpeg_claiming(60000, tiff(compression="jpeg")), "corrupt", "far larger"),
    "unwritten-strip": (retag(tiff(rowsperstrip=24), StripByteCounts=(4608, 0)), "truncated", "TIFF"),
    "cut-metadata": (ome(TILE, "YXS", PhysicalSizeX=0.25)[:-50], "truncated", "TIFF"),
    "countless-tiles": (
        patched(pillow("JPEG2000", np.tile(TILE, (2, 2, 1))), b"\xff\x51", 22, b"\0\0\0\1" * 2),
        "too_large",
        "tiles",
    ),
    "deep-and-large": (
        retag(tiff(TILE / 255, photometric="rgb"), ImageWidth=7000, ImageLength=7000),
        "too_large",
        "600 MB",
    ),
    "missing": ("no/such/tile.png", "file_not_found", "no such file"),
    "folder": (".", "unreadable", "can't be read"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_cause_is_named(name):
    source, code, words = REFUSED[name]
    error = refusal(source)
    assert error.code == code
    assert words in error.message


WHOLE = {
    **{kind: pillow(kind) for kind in (*KINDS, "WEBP")},
    "progressive": pillow("JPEG", progressive=True),
    "jpeg-with-thumbnail": pillow("JPEG", comment=b"ends like a thumbnail \xff\xd9"),
    "packbits": pillow("TIFF", compression="packbits"),
    "tiled": tiff(tile=(16, 16), compression="zlib"),
    "channels": ome(),
    "imagej": imagej(),
}


@pytest.mark.parametrize("share", [0.01, 0.3, 0.5, 0.9])
@pytest.mark.parametrize("name", WHOLE)
def test_a_truncated_file_is_never_filled_in(name, share):
    error = refusal(WHOLE[name][: max(20, int(len(WHOLE[name]) * share))])
    assert "truncated" in error.message
    assert error.code == "truncated" or share == 0.01


@pytest.mark.parametrize("name", [*KINDS, "WEBP"])
def test_damaged_files_do_not_wear_out_the_interpreter(name):
    """Before Python 3.12, a decoder that drops a reference to None on each failure aborts the process in the end."""
    data = WHOLE[name][: len(WHOLE[name]) // 2]
    gc.collect()
    before = sys.getrefcount(None)
    for _ in range(200):
        refusal(data)
    assert sys.getrefcount(None) > before - 100


def test_a_truncated_pillow_image_is_an_input_error():
    assert "truncated" in refusal(Image.open(io.BytesIO(WHOLE["PNG"][:2000]))).message


OVERSIZED = {
    "png": png_claiming(20000, 20000),
    "jpeg": jpeg_claiming(20000),
    "bmp": patched(pillow("BMP"), b"BM", 18, struct.pack("<II", 20000, 20000)),
    "jp2": patched(pillow("JPEG2000"), b"ihdr", 4, struct.pack(">II", 20000, 20000)),
    "webp-lossy": patched(pillow("WEBP"), b"\x9d\x01\x2a", 3, struct.pack("<HH", 16000, 16000)),
    "webp-lossless": patched(pillow("WEBP", lossless=True), b"VP8L", 9, b"\xff\xff\xff\x0f"),
    "webp-extended": patched(pillow("WEBP", with_alpha(TILE, 9)), b"VP8X", 12, b"\xff\xff\0" * 2),
    "tiff": retag(tiff(), ImageWidth=20000, ImageLength=20000),
    "slide": retag(tiff(tile=(16, 16), description="Aperio |MPP = 0.5"), ImageWidth=46000, ImageLength=32914),
}


def test_a_jpeg_past_pillows_own_limit_has_its_header_read_and_leaves_that_limit():
    limit = Image.MAX_IMAGE_PIXELS
    assert read_header(OVERSIZED["jpeg"], max_pixels=400_000_000).size == (20000, 20000)
    assert limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("name", OVERSIZED)
def test_an_oversized_file_is_refused_from_its_header(name):
    with pytest.raises(InputError, match="histovote slide"):
        read_header(OVERSIZED[name])
    tracemalloc.start()
    try:
        assert refusal(OVERSIZED[name]).code == "too_large"
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


def test_a_5000_pixel_region_is_within_the_limit():
    assert read_header(png_claiming(5000, 5000)).size == (5000, 5000)


@pytest.mark.parametrize("source", [*WHOLE.values(), TILE, Image.fromarray(TILE)], ids=[*WHOLE, "array", "pillow"])
def test_the_limit_can_be_moved(source):
    assert read_image(source, max_pixels=GREY.size).pixels.shape == TILE.shape
    assert refusal(source, max_pixels=GREY.size - 1).code == "too_large"
