"""Telling a file's format from its first bytes."""

import re

from histovote.errors import InputError

SIGNATURE_BYTES = 132

READABLE = {
    "TIFF": re.compile(rb"II[*+]\0|MM\0[*+]"),
    "PNG": re.compile(rb"\x89PNG"),
    "JPEG": re.compile(rb"\xff\xd8\xff"),
    "WebP": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "BMP": re.compile(rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0", re.DOTALL),
    "JPEG 2000": re.compile(rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51"),
}
_EXPORT = "Export it as PNG or TIFF."
OTHER_FORMATS = {
    rb"GIF8[79]a": f"a GIF, with 256 colours at most. {_EXPORT}",
    rb"....ftyp(avi[fs]|hei[cx]|mif1)": f"a HEIC or AVIF image. {_EXPORT}",
    rb"\xff\x0a|\0\0\0\x0cJXL ": f"a JPEG XL image. {_EXPORT}",
    rb"8BPS": f"a Photoshop document. {_EXPORT}",
    rb"ZISRAWFILE": f"a Zeiss CZI image. {_EXPORT}",
    rb"\xda\xce\xbe\x0a": f"a Nikon ND2 image. {_EXPORT}",
    rb".{128}DICM": "DICOM. If it is a whole slide, use `histovote slide`.",
}
_NO_IMAGE = {
    rb"%PDF-": "a PDF document",
    rb"PK\x03\x04": "a ZIP archive",
    rb"\x1f\x8b": "a gzip archive",
    rb"version https://git-lfs": "a Git LFS pointer, whose image was never fetched",
    rb"\0\x05\x16\x07": "macOS metadata about another file",
    rb"(?i)\s*<(!doctype )?html": "a web page",
}


def find_format(start: bytes) -> str:
    """The name of a readable format, from a file's first `SIGNATURE_BYTES`. Any other file is an InputError."""
    for name, signature in READABLE.items():
        if signature.match(start):
            return name
    if not start:
        raise InputError("empty", "The file is empty: it has 0 bytes.")
    if other := _match(OTHER_FORMATS, start):
        raise InputError("unsupported_format", f"The file is {other}")
    if other := _match(_NO_IMAGE, start):
        raise InputError("not_an_image", f"The file is not an image: it is {other}.")
    raise InputError("not_an_image", f"The file is not an image in a format that can be read: {', '.join(READABLE)}.")


def _match(kinds: dict[bytes, str], start: bytes) -> str | None:
    return next((kind for signature, kind in kinds.items() if re.match(signature, start, re.DOTALL)), None)
