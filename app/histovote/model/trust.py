"""What calibration fitted, as the card keeps it."""

from typing import Self

from pydantic import Field, model_validator

from histovote.names import FUSION_RULES, FusionRule
from histovote.records import Record
from histovote.safe_paths import InnerPath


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


class Probes(Record):
    """Linear probes on the members' features, which score the model's own kind of tissue low and other tiles high."""

    file: InnerPath
    """A NumPy archive. Under each probed member's number it holds `[F+1,K]`: K probes' weights, then their biases."""
    limit: float
    """A tile fails when the members' mean score passes this on any probe."""
    first_limit: float | None = None
    """The limit for the first member's own score, for the cascade. None if that member has no features."""


class Novelty(Record):
    """The test for tissue that the model never saw. It rejects nothing, but such tissue is never `confident`."""

    files: list[InnerPath] = Field(min_length=1)
    """A `Reference` in each: the calibration tiles', then any that corrections added. The nearest counts."""
    limit: float
    """The novelty above which one tile alone is unlike them. For most tiles of a slide it is 1."""


class Rejection(Record):
    """Limits on a tile's image statistics and features. A limit is None where the calibration tiles broke it."""

    min_marks: float | None = None
    """Glass with fewer marks is rejected. None for a model that has a class for glass."""
    min_colour: float | None = None
    min_stain: float | None = None
    max_brown: float | None = None
    knows_dab: bool = False
    """Whether the calibration tiles had DAB, so that a slide with it is not reported as unlike H&E."""
    min_detail: float | None = None
    max_grain: float | None = None
    passes_faded: bool = True
    """Whether pale, pink or purple tiles are spared the test of their stain, which fading upsets."""
    probes: Probes | None = None
    """None where no member has features, or there were too few tiles."""
    novelty: Novelty | None = None
    """Fitted with the probes, on the same members."""


class Trust(Record):
    """Calibration, conformal sets, rejection and the cascade, fitted on tiles that no member trained on."""

    tiles: int
    """How many tiles that was."""
    coverage: float = Field(gt=0, lt=1)
    rules: dict[FusionRule, Calibration]
    rejection: Rejection | None = None
    cascade: Cascade | None = None
    scale: Probes | None = None
    """Probes for tissue that is more or less magnified than the model's. None for a model with no mpp."""
    geometric_mean: bool = True
    """Whether overlapping windows that agree are pooled by their geometric mean. The plain one is underconfident."""

    @model_validator(mode="after")
    def _has_every_rule(self) -> Self:
        if missing := [rule for rule in FUSION_RULES if rule not in self.rules]:
            raise ValueError(f"the rule {missing[0]} is not calibrated")
        return self

    @property
    def novelty(self) -> Novelty | None:
        return self.rejection.novelty if self.rejection else None

    @property
    def files(self) -> list[str]:
        probes = [each.file for each in (self.rejection and self.rejection.probes, self.scale) if each]
        return probes + (self.novelty.files if self.novelty else [])
