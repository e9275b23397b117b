"""The settings of a recipe for heads on frozen encoders."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, field_validator

from histovote.heads.views import MAX_VIEWS
from histovote.recipes.recipe import BaseRecipe, SplitSettings


class HeadsSplit(SplitSettings):
    """Cross-validation calibrates and measures the heads, so no tiles need be set aside."""

    validation: Annotated[float, Field(ge=0, le=0)] = 0
    test: Annotated[float, Field(ge=0, lt=1)] = 0
    folds: Annotated[int, Field(ge=2, le=20)] = 5


class HeadsRecipe(BaseRecipe):
    method: Literal["heads"] = "heads"
    encoders: Annotated[tuple[str, ...], Field(min_length=1)]
    """One member for each, the cheapest first."""
    views: Annotated[int, Field(ge=1, le=MAX_VIEWS)] | None = None
    """How many versions of each tile the heads learn from. By default, more for a small set."""
    penalty: PositiveFloat = 0.01
    """The weight of the L2 penalty, on embeddings that are scaled to a mean squared length of 1."""
    split: HeadsSplit = HeadsSplit()

    @field_validator("encoders", mode="before")
    @classmethod
    def _each_once(cls, value: Any) -> Any:
        """`--set encoders=a,b` gives one string."""
        names = [name.strip() for name in value.split(",")] if isinstance(value, str) else value
        return list(dict.fromkeys(map(str, names))) if isinstance(names, list) else names
