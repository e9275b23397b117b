"""What a recipe can say. Imports no Keras, so that recipes are listed and checked at once."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from histovote.records import Record
from histovote.training.recipe import BaseRecipe

Share = Annotated[float, Field(ge=0, le=1)]
Colour = Literal["rgb", "standardised", "grey"]


class Augment(Record):
    """Random changes to training tiles. Each number is the share of tiles that get the change."""

    flips: bool = False
    """Flips and right-angle rotations."""
    warp: Share = 0
    """Any rotation, a shift and a zoom."""
    scale: Share = 0
    """Another magnification, from twice the tiles' own down to a quarter of it."""
    glass: Share = 0
    """A part of the tile replaced with glass, as at the edge of a section."""
    stain: Share = 0
    """Another lab's colours: each stain's amount and hue, density, contrast and white point."""
    restain: Share = 0
    """The tile's own two stains, redrawn in other hues and at a standard strength."""
    thin: Share = 0
    """A thinner section: paler, with more contrast between nuclei and the rest."""
    focus: Share = 0
    """Blur or sharpening, and sensor noise."""
    jpeg: Share = 0
    mixup: Share = 0
    cutmix: Share = 0


class MemberSettings(Record):
    """How one member is built and fitted."""

    backbone: str | None = None
    weights: str = "imagenet"
    """`imagenet`, `random`, a published member such as `kather-crc@1/mobilenetv2`, or a safetensors file."""
    stages: PositiveInt | None = None
    """How many of the backbone's stages to keep."""
    freeze: NonNegativeInt | Literal["all"] = 0
    """How many of its first stages stay as they are."""
    input_size: PositiveInt | None = None
    colour: Colour = "rgb"
    hidden: tuple[PositiveInt, ...] = ()
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0

    epochs: PositiveInt = 10
    batch_size: PositiveInt = 32
    least_steps: PositiveInt = 1
    """On a small set the batch shrinks, and the rate with it, until an epoch has this many steps."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    rate: PositiveFloat = 1e-3
    schedule: Literal["constant", "cosine", "plateau", "steps"] = "constant"
    weight_decay: NonNegativeFloat = 0
    label_smoothing: Share = 0
    average: Annotated[float, Field(ge=0, lt=1)] = 0
    """The momentum of a moving average of the weights, which replaces them at the end."""
    balance: Literal["none", "classes", "groups"] = "none"
    augment: Augment = Augment()
    crop: NonNegativeInt = 0
    """Larger tiles are fitted on random squares of at least this side, and served whole. 0 is no cropping."""


class External(Record):
    """Labelled tiles from elsewhere, on which the finished model is tested."""

    path: str
    """A folder of class folders, or a CSV."""
    map: dict[str, str] = Field(default_factory=dict)
    """The model's class for each of their classes that has another name."""
    mpp: PositiveFloat | None = None
    group_by: str | None = None


class Recipe(BaseRecipe):
    """How to fine-tune a model."""

    method: str = "ensemble"
    precisions: tuple[Literal["int8", "float16"], ...] = ("int8", "float16")
    """The cheaper graphs to try, beside float32. With none, exporting is quicker and serving is slower."""
    members: Annotated[
        dict[Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]*$")], MemberSettings], Field(min_length=1)
    ]
    options: dict[str, Any] = Field(default_factory=dict)
    """Settings of the method, which checks them."""
    external: dict[str, External] = Field(default_factory=dict)
