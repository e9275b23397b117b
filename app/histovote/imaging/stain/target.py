"""The colours that stain normalisation aims at."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from histovote.records import Record

StainMethod = Literal["reinhard", "macenko", "vahadane"]

_Stain = tuple[float, float, float]


class StainTarget(Record):
    """A method and the numbers fitted for it. It goes in the card."""

    method: StainMethod
    mean: tuple[float, float, float] | None = None
    """Reinhard: the mean of L*, a* and b*."""
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    """Reinhard: their standard deviations."""
    stains: tuple[_Stain, _Stain] | None = None
    """Macenko and Vahadane: the RGB optical density of haematoxylin, then of eosin, as unit vectors."""
    strengths: tuple[PositiveFloat, PositiveFloat] | None = None
    """Macenko and Vahadane: the 99th percentile of each stain's concentration."""
    max_gain: float | None = Field(None, ge=1)
    """The most that contrast or stain is multiplied or divided by. With it, glass is left as it is. None is the
    method as its paper gives it, which darkens fat and glass."""

    @model_validator(mode="after")
    def _has_its_numbers(self) -> Self:
        needed = ("mean", "std") if self.method == "reinhard" else ("stains", "strengths")
        if any(getattr(self, name) is None for name in needed):
            raise ValueError(f"a {self.method} target needs {' and '.join(needed)}")
        return self
