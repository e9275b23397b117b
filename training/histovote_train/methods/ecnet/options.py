"""The `[options]` of the method `ecnet`."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from histovote.records import Record

Magnification = Annotated[float, Field(ge=2, le=100)]


class Options(Record):
    masks: str | None = None
    """A folder of images/ and masks/ to train SrCN on."""
    magnification: Magnification = 20
    """Of the model's tiles. It sets the edge step's window."""
    mask_magnification: Magnification = 40
    """Of the images with masks, which are resampled to the tiles'."""
    patches: PositiveInt = 2048
    """How many patches SrCN trains on, however many images there are."""
    srcn_width: PositiveInt = 16
    ridge: PositiveFloat = 1.0
