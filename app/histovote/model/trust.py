"""What calibration fitted, as the card keeps it."""

from pydantic import Field

from histovote.names import FusionRule
from histovote.records import Record


class Calibration(Record):
    """How one fusion rule's output becomes calibrated probabilities and a conformal set."""

    temperature: float = Field(default=1.0, gt=0)
    threshold: float | None = Field(default=None, ge=0, le=1)
    """A class is plausible from this calibrated probability up. None where there were too few tiles to tell."""
    cascade_threshold: float | None = Field(default=None, ge=0, le=1)
    """The same, for answers of the cascade."""


class Cascade(Record):
    """When the first member answers alone."""

    temperature: float = Field(gt=0)
    sure: float = Field(ge=0, le=1)
    """The calibrated probability that its likeliest class must reach."""
    share: float = Field(ge=0, le=1)
    """How many of the calibration tiles stopped at it."""


class Trust(Record):
    """Calibration, conformal sets, rejection and the cascade, fitted on tiles that no member trained on."""

    tiles: int
    coverage: float = Field(gt=0, lt=1)
    rules: dict[FusionRule, Calibration]
    cascade: Cascade | None = None

    @property
    def files(self) -> list[str]:
        return []
