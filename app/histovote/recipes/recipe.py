"""The settings that every recipe has."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from histovote.names import FusionRule
from histovote.records import Record


class SplitSettings(Record):
    validation: Annotated[float, Field(gt=0, lt=1)] = 0.125
    test: Annotated[float, Field(gt=0, lt=1)] = 0.1
    by_group: bool | Literal["test"] = True
    """`test` holds groups out for the test part only, which leaves more of a few slides to train on."""
    leak_guard: bool = True


class BaseRecipe(Record):
    summary: str = ""
    paper: str | None = None
    fusion: FusionRule = "product"
    seed: NonNegativeInt = 0
    tile_size: Annotated[int, Field(ge=16, le=1024)] | None = None
    mpp: PositiveFloat | None = None
    """The scale of the labelled images, in place of what they or their table say."""
    stain: Literal["none", "reinhard", "macenko", "vahadane"] = "none"
    coverage: Annotated[float, Field(gt=0, lt=1)] | None = None
    """By default, the highest that the number of calibration tiles supports."""
    credit: str | None = None
    """Who made the data, and its licence, for the card."""
    organ: str | None = None
    class_descriptions: dict[str, str] = Field(default_factory=dict)
    split: SplitSettings = SplitSettings()
