import csv
import io
import os
import struct
import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from histovote.errors import InputError
from histovote.imaging.decode import Picture, read_header, read_image
from tests.imaging.writers import DEEP, PLANES, TILE, gap, imagej, ome, pages, pillow, retag, tiff, with_alpha

SMALL = TILE[::2, ::2]
BGR = PLANES[::-1]
RAMP = np.arange(256, dtype=np.uint8)
TABLES = [np.outer(colour, RAMP).astype(np.uint8) for colour in np.eye(3)[::-1]]
YCBCR = np.asarray(Image.fromarray(TILE).convert("YCbCr"))
CMYK = Image.fromarray(TILE).convert("CMYK")


def bmp_with_unused_bytes(pixels):
    """32 bits a pixel and no masks, which means that the fourth byte is not alpha."""
    height, width, _ = pixels.shape
    rows = with_alpha(pixels[::-1, :, ::-1], 0).tobytes()
    return struct.pack("<2sI4x2I2i2H24x", b"BM", 54 + len(rows), 54, 40, width, height, 1, 32) + rows


EXACT = {
    "png": pillow("PNG"),
    "png-16": imagecodecs.png_encode(DEEP),
    "png-16-alpha": imagecodecs.png_encode(with_alpha(DEEP, 65535)),
    "png-12-in-16": imagecodecs.png_encode(DEEP >> 4),
    "png-opaque": pillow("PNG", with_alpha(TILE, 255)),
    "png-trailing-bytes": pillow("PNG") + b"\r\n" * 20,
    "bmp": pillow("BMP"),
    "bmp-unused-fourth-byte": bmp_with_unused_bytes(TILE),
    "webp": pillow("WEBP", lossless=True),
    "jp2": pillow("JPEG2000"),
    "j2k": pillow("JPEG2000", no_jp2=True),
    "jp2-16": imagecodecs.jpeg2k_encode(DEEP, level=0),
    "jp2-12": imagecodecs.jpeg2k_encode(DEEP >> 4, level=0, bitspersample=12),
    **{f"tiff-{name}": tiff(compression=name) for name in (None, "packbits", "lzw", "zlib", "zstd", "lzma")},
    "tiff-jpeg2000": tiff(compression="jpeg2000", compressionargs={"level": 0}, tile=(32, 32)),
    "tiff-webp": tiff(compression="webp", compressionargs={"lossless": True}),
    "tiff-pillow": pillow("TIFF", compression="packbits", dpi=(72, 72)),
    "tiff-predictor": tiff(compression="lzw", predictor=True, rowsperstrip=5),
    "tiff-big-endian": tiff(byteorder=">"),
    "tiff-big-endian-16": tiff(TILE.astype(np.uint16) << 8, byteorder=">"),
    "tiff-tiled-big": tiff(tile=(32, 32), bigtiff=True, compression="zlib"),
    "tiff-one-padded-tile": tiff(tile=(512, 512), compression="zlib"),
    "tiff-planar": tiff(PLANES, photometric="rgb", planarconfig="separate"),
    "tiff-planar-16": tiff(PLANES.astype(np.uint16) * 257, photometric="rgb", planarconfig="separate", tile=(16, 16)),
    **{f"tiff-{bits}-in-16": tiff(DEEP >> 16 - bits) for bits in (8, 10, 12, 14, 16)},
    "tiff-12-packed": tiff(DEEP >> 4, bitspersample=12),
    "tiff-signed-16": tiff((DEEP >> 1).astype(np.int16), photometric="rgb"),
    "tiff-32": tiff(DEEP.astype(np.uint32) * 65537, photometric="rgb"),
    **{f"tiff-float{bits}": tiff((TILE / 255).astype(f"float{bits}"), photometric="rgb") for bits in (16, 32, 64)},
    "tiff-float-255": tiff(TILE.astype(np.float32), photometric="rgb"),
    "tiff-float-65535": tiff(DEEP.astype(np.float32), photometric="rgb"),
    "tiff-cmyk": pillow("TIFF", CMYK),
    "tiff-spare-sample": tiff(with_alpha(TILE, 0), photometric="rgb", extrasamples=["unspecified"]),
    "tiff-three-bands": tiff(photometric="minisblack", planarconfig="contig"),
    "tiff-thumbnail-last": pages((TILE, {}), (SMALL, {"subfiletype": 1})),
    "tiff-thumbnail-first": pages((SMALL, {"subfiletype": 1}), (TILE, {})),
    "tiff-image-under-thumbnail": pages((SMALL, {"subfiletype": 1, "subifds": 1}), (TILE, {})),
    "tiff-unmarked-pyramid": pages((TILE, {}), (SMALL, {}), (SMALL[::2, ::2], {})),
    "tiff-mask": pages((TILE, {}), (np.ones(TILE.shape[:2], bool), {"subfiletype": 4, "photometric": "mask"})),
    "ome-pyramid": pages((TILE, {"subifds": 1}), (SMALL, {"subfiletype": 1}), ome=True),
    "ome-samples": ome(TILE, "YXS"),
    "ome-planar-samples": ome(PLANES, "SYX"),
    "ome-unnamed": ome(),
    "ome-numbered": ome(Channel={"Name": ["Channel 1", "Channel 2", "Channel 3"]}),
    "ome-named": ome(BGR, Channel={"Name": ["Blue", "Green", "Red"]}),
    "ome-coloured": ome(BGR, Channel={"Color": [65535, 16711935, -16776961]}),
    "imagej-rgb": imagej(TILE, "YXS"),
    "imagej-composite-16": imagej(PLANES.astype(np.uint16) * 257, mode="composite"),
    "imagej-labelled": imagej(BGR, Labels=["Blue", "Green", "Red"]),
    "imagej-bio-formats": imagej(Labels=[f"c:{number}/3 - case 7.czi #1" for number in (1, 2, 3)]),
    "imagej-tables": imagej(BGR, LUTs=TABLES),
}
LOSSY = {
    "jpeg": pillow("JPEG", quality=95, subsampling=0),
    "jpeg-progressive": pillow("JPEG", quality=95, subsampling=0, progressive=True),
    "jpeg-stored-as-rgb": pillow("JPEG", quality=95, keep_rgb=True),
    "jpeg-cmyk": pillow("JPEG", CMYK, quality=95),
    "jpeg-with-preview": pillow(
        "MPO", quality=95, subsampling=0, save_all=True, append_images=[Image.fromarray(SMALL)]
    ),
    "webp-lossy": pillow("WEBP", quality=100),
    **{f"{kind}-palette": pillow(kind, Image.fromarray(TILE).quantize()) for kind in ("PNG", "BMP", "TIFF")},
    "tiff-jpeg": tiff(compression="jpeg", compressionargs={"level": 95}, subsampling=(1, 1), tile=(32, 32)),
    "tiff-jpeg-tables": pillow("TIFF", compression="jpeg", quality=95),
    "tiff-ycbcr": tiff(YCBCR, photometric="ycbcr", subsampling=(1, 1)),
}
FILES = EXACT | LOSSY


@pytest.mark.parametrize("name", FILES)
def test_every_layout_gives_the_tile(name):
    picture = read_image(FILES[name])
    assert (picture.pixels.dtype, picture.pixels.shape, picture.mpp) == (np.uint8, TILE.shape, None)
    assert picture.pixels.flags.c_contiguous
    assert gap(picture.pixels, TILE) <= (0 if name in EXACT else 5)
    assert read_header(FILES[name]).size == TILE.shape[:2]


def test_subsampled_ycbcr_tiff_is_converted():
    blocks = YCBCR.reshape(24, 2, 32, 2, 3).swapaxes(1, 2).reshape(-1, 4, 3)
    stored = np.hstack([blocks[..., 0], blocks[..., 1:].mean(axis=1).round()]).astype(np.uint8)
    data = tiff(np.resize(stored, TILE.shape), photometric="ycbcr", subsampling=(1, 1))
    assert gap(read_image(retag(data, YCbCrSubSampling=(2, 2), StripByteCounts=stored.size)).pixels, TILE) < 5


def test_lab_tiff_is_converted():
    lab = Image.fromarray(TILE).convert("LAB")
    assert gap(read_image(pillow("TIFF", lab)).pixels, TILE) < 3
    assert gap(read_image(lab).pixels, TILE) < 3


@pytest.mark.parametrize("name", ["png", "tiff-tiled-big", "jpeg-cmyk", "bmp"])
def test_a_path_is_read_by_content(name, tmp_path):
    path = tmp_path / "färbung 1.txt"
    path.write_bytes(FILES[name])
    for source in (path, str(path), bytearray(FILES[name])):
        np.testing.assert_array_equal(read_image(source).pixels, read_image(FILES[name]).pixels)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/fd")
def test_a_pipe_is_read():
    reader, writer = os.pipe()
    os.write(writer, FILES["png"])
    os.close(writer)
    np.testing.assert_array_equal(read_image(f"/dev/fd/{reader}").pixels, TILE)
    os.close(reader)


IN_MEMORY = {
    "uint8": TILE,
    "int64": TILE.astype(int),
    "uint16": DEEP,
    "float-0-1": TILE / 255,
    "float-0-255": TILE.astype(np.float32),
    "channels-first": PLANES,
    "batch-of-one": PLANES[None] / 255,
    "rgba": with_alpha(TILE, 255),
    "rgba-float": with_alpha(TILE / 255, 1),
    "strided": TILE.repeat(2, axis=1)[:, ::2],
    "picture": Picture(TILE),
    **{f"pillow-{mode}": Image.fromarray(TILE).convert(mode) for mode in ("RGB", "RGBA", "RGBX", "CMYK")},
}


@pytest.mark.parametrize("name", IN_MEMORY)
def test_arrays_and_pillow_images(name):
    np.testing.assert_array_equal(read_image(IN_MEMORY[name]).pixels, TILE)


@pytest.mark.parametrize("name", ["png", "tiff-pillow", "tiff-planar-16", "tiff-12-in-16", "PNG-palette", "jpeg-cmyk"])
def test_an_opened_pillow_image_reads_as_its_file_does(name):
    with Image.open(io.BytesIO(FILES[name])) as image:
        np.testing.assert_array_equal(read_image(image).pixels, read_image(FILES[name]).pixels)


COVER = np.tile(np.linspace(0, 255, TILE.shape[1]).round().astype(np.uint8), (len(TILE), 1))
RGBA = with_alpha(TILE, COVER)
PREMULTIPLIED = with_alpha((TILE * (COVER[..., None] / 255)).round().astype(np.uint8), COVER)
TRANSPARENT = {
    "png": pillow("PNG", RGBA),
    "png-16": imagecodecs.png_encode(RGBA.astype(np.uint16) * 257),
    "webp": pillow("WEBP", RGBA, lossless=True),
    "jp2": pillow("JPEG2000", RGBA),
    "tiff": tiff(RGBA, extrasamples=["unassalpha"]),
    "tiff-premultiplied": tiff(PREMULTIPLIED, extrasamples=["assocalpha"]),
    "array": RGBA / 255,
    "pillow": Image.fromarray(RGBA),
}


@pytest.mark.parametrize("name", TRANSPARENT)
def test_transparency_is_white(name):
    expected = Image.alpha_composite(Image.new("RGBA", TILE.shape[1::-1], "white"), Image.fromarray(RGBA))
    np.testing.assert_allclose(read_image(TRANSPARENT[name]).pixels, np.asarray(expected)[..., :3], atol=1)


@pytest.mark.parametrize("mode", ["RGB", "P"])
def test_a_transparent_colour_is_white(mode):
    image = Image.fromarray(TILE).quantize(8).convert(mode)
    data = pillow("PNG", image, transparency=image.getpixel((0, 0)))
    for source in (data, Image.open(io.BytesIO(data))):
        pixels = read_image(source).pixels
        assert (pixels[0, 0] == 255).all()
        assert pixels.min() < 200


def test_tiles_that_a_scanner_left_out_are_white():
    parts = iter([TILE[:32, :32], None])
    pixels = read_image(tiff(parts, shape=(32, 64, 3), dtype="uint8", tile=(32, 32), compression="zlib")).pixels
    assert (pixels[:, 32:] == 255).all()
    np.testing.assert_array_equal(pixels[:, :32], TILE[:32, :32])


def test_a_large_region_is_converted_band_by_band():
    region = np.tile(TILE, (30, 20, 1))
    np.testing.assert_array_equal(read_image(with_alpha(region.astype(np.uint16) * 257, 65535)).pixels, region)
    np.testing.assert_array_equal(read_image(Image.fromarray(region)).pixels, region)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["png", "jpeg", "bmp", "webp", "jp2", "tiff-pillow", "tiff-jpeg", "imagej-tables"])
@given(data=st.data())
def test_a_damaged_file_gives_pixels_or_an_input_error(name, data):
    damaged = bytearray(FILES[name])
    for place, value in data.draw(st.lists(st.tuples(st.integers(-200, 300), st.integers(0, 255)), max_size=6)):
        damaged[place] = value
    try:
        pixels = read_image(bytes(damaged), max_pixels=10**6).pixels
    except InputError as error:
        assert error.message.endswith(".")
    else:
        assert (pixels.dtype, pixels.ndim, pixels.shape[-1]) == (np.uint8, 3, 3)


def test_a_plain_tiff_needs_no_tifffile(tmp_path):
    (path := tmp_path / "tile.tif").write_bytes(FILES["tiff-pillow"])
    code = "import sys; from histovote.imaging.decode import read_image; read_image(sys.argv[1]); print(*sys.modules)"
    assert "tifffile" not in subprocess.check_output([sys.executable, "-c", code, path], text=True).split()


def test_public_tiffs_agree_with_pillow(real_data):
    paths = sorted((real_data / "tiff").glob("*.tif*"))
    assert paths
    for path in paths:
        with Image.open(path) as image:
            assert gap(read_image(path).pixels, np.asarray(image.convert("RGB"))) < 0.5, path.name


def test_awkward_files(real_data):
    folder = real_data.parent / "awkward"
    if not folder.is_dir():
        pytest.skip("there are no awkward files beside the data")
    right = {"same": "reference.png", "white": "on-white.png"}
    for name, expected in list(csv.reader((folder / "expected.csv").read_text().splitlines()))[1:]:
        if expected in ("error", "no-label"):
            with pytest.raises(InputError):
                read_image(folder / name)
        elif expected in right:
            picture = read_image(folder / name)
            assert (gap(picture.pixels, read_image(folder / right[expected]).pixels), picture.mpp) == (0, None), name


@pytest.mark.parametrize("side", [48, 1000], ids=["small", "kept-open"])
@pytest.mark.parametrize("kind", ["TIFF", "BMP"])
def test_a_header_decodes_later_without_opening_its_file_again(tmp_path, kind, side):
    pixels = np.resize(TILE, (side, side + 16, 3))
    (path := tmp_path / "image").write_bytes(pillow(kind, pixels))
    header = read_header(path)
    assert (header.size, header.pixel_count) == ((side, side + 16), side * (side + 16))
    if os.name == "posix":
        path.unlink()
    np.testing.assert_array_equal(read_image(header).pixels, pixels)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
@pytest.mark.parametrize("side", [17, 150, 700, 730])
def test_pngs_of_one_or_many_chunks_match_pillow(mode, side):
    image = Image.fromarray(np.random.default_rng(side).integers(0, 256, (side, side, 3), np.uint8)).convert(mode)
    np.testing.assert_array_equal(read_image(pillow("PNG", image, compress_level=1)).pixels, image.convert("RGB"))


@pytest.mark.parametrize("rows", [1, 7, 1000])
@pytest.mark.parametrize("order", "<>")
def test_packbits_strips_are_joined(rows, order):
    picture = TILE.copy()
    picture[5:20] = 240
    data = tiff(picture, compression="packbits", rowsperstrip=rows, byteorder=order, metadata=None)
    assert np.array_equal(read_image(data).pixels, picture)


def test_packbits_strips_may_lie_in_any_order():
    data = bytearray(tiff(compression="packbits", rowsperstrip=8, metadata=None))
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = file.pages[0]
        start, count, tag = page.dataoffsets[0], page.databytecounts[0], page.tags["StripOffsets"]
    struct.pack_into("<I", data, tag.valueoffset, len(data))
    data += data[start : start + count]
    data[start : start + count] = bytes(count)
    assert np.array_equal(read_image(bytes(data)).pixels, TILE)
