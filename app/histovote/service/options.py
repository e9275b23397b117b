"""The options of a request to classify images."""

from typing import Annotated

from pydantic import Field

from histovote.imaging.resample import MAX_MPP, MIN_MPP
from histovote.names import FusionRule
from histovote.records import Record

Mpp = Annotated[float, Field(ge=MIN_MPP, le=MAX_MPP)]


class Options(Record):
    """How a request wants its images classified."""

    fusion: FusionRule | None = None
    """How members are combined. By default, the model's own rule."""
    mpp: Mpp | None = None
    """The images' micrometres per pixel, in place of what their files say."""
    cascade: bool = False
    """Let the cheapest member answer alone when it is sure."""
    grid: bool = False
    """Add each window's answer, for an image larger than a tile."""
