"""Recipes: what they can say, reading one, and `--set`. It imports no Keras, so they are listed and checked at once."""

import difflib
import tomllib
from collections.abc import Iterable
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from histovote.errors import UsageError, spelled
from histovote.heads.recipe import HeadsRecipe, HeadsSplit
from histovote.recipes.recipe import BaseRecipe
from histovote.records import Record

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


Table = dict[str, Any]
_Settings = TypeVar("_Settings", bound=Record)

_BUILT_IN = Path(__file__).parent / "recipes"

_FINE_TUNING = {*MemberSettings.model_fields, *Recipe.model_fields, "only"} - {*BaseRecipe.model_fields}
_HEADS = {*HeadsRecipe.model_fields} - {*Recipe.model_fields}

# Each setting's last word, and the key that `--set` takes for it.
_KEYS = {word: f"split.{word}" for word in HeadsSplit.model_fields}
_KEYS |= {word: f"augment.{word}" for word in Augment.model_fields}
_KEYS |= {word: word for word in (*BaseRecipe.model_fields, *_FINE_TUNING, *_HEADS)}


def recipe_names() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def load_recipe(name_or_file: str | Path, changes: Iterable[str] = ()) -> Recipe | HeadsRecipe:
    """A built-in recipe or a TOML file, with changes of the form `KEY=VALUE`.

    A member setting at the top of the file holds for every member that doesn't give its own. As a change, it holds
    for every member. `only` keeps some of the members.
    """
    path = recipe_path(name_or_file)
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UsageError("bad_recipe", f"{path} is not TOML in UTF-8: {error}") from error
    if table.get("method") == "heads":
        return load_settings(HeadsRecipe, changes, table)
    members = table.get("members")
    if not isinstance(members, dict) or not all(isinstance(own, dict) for own in members.values()):
        raise UsageError("bad_recipe", f"{name_or_file} needs a [members.NAME] table for each member.")
    shared = {key: table.pop(key) for key in list(table) if key in MemberSettings.model_fields}
    table["members"] = {name: _merged(shared, own) for name, own in members.items()}
    for change in changes:
        table = _merged(table, _for_members(_parsed(change), members))
    if "only" in table:
        table["members"] = _chosen(table["members"], table.pop("only"))
    return checked(Recipe, table)


def load_settings(record: type[_Settings], changes: Iterable[str], table: Table | None = None) -> _Settings:
    """The settings of `table`, or else the defaults, with changes of the form `KEY=VALUE`."""
    return checked(record, reduce(_merged, map(_parsed, changes), table or {}))


def checked(record: type[_Settings], table: Table, *place: str) -> _Settings:
    """The settings, or an error that says which key is wrong. `place` is where their table lies in a recipe."""
    try:
        return record.model_validate(table)
    except ValidationError as error:
        first = error.errors()[0]
    key = ".".join(map(str, (*place, *first["loc"])))
    given = spelled(key) if key in ("epochs", "encoders") else key
    if record is HeadsRecipe and key in (*_FINE_TUNING, "split.validation"):
        cause = f"{given} is a fine-tuning setting, and this recipe fits heads on frozen encoders."
        raise UsageError("bad_recipe", cause, "recipe", "Leave it out, or fine-tune with {} deep.")
    if record is Recipe and key in _HEADS:
        cause = f"{given} is for heads on frozen encoders, and this recipe fine-tunes networks."
        raise UsageError("bad_recipe", cause, "recipe", "Leave it out, or use {} default.")
    if first["type"] != "extra_forbidden":
        fault = f"{first['msg']}, not {first['input']!r}."
    elif issubclass(record, BaseRecipe):
        near = difflib.get_close_matches(str(first["loc"][-1]), _KEYS, n=1, cutoff=0.7)
        fault = "no such setting." + (f" Did you mean {_KEYS[near[0]]}?" if near else "")
    else:
        fault = f"no such setting can be given here. These can: {', '.join(record.model_fields) or 'none'}."
    raise UsageError("bad_recipe", f"Recipe setting {key}: {fault}")


def recipe_path(name_or_file: str | Path) -> Path:
    path = _BUILT_IN / f"{name_or_file}.toml" if name_or_file in recipe_names() else Path(name_or_file)
    if not path.is_file():
        raise UsageError("bad_recipe", f"{name_or_file} is neither a file nor one of: {', '.join(recipe_names())}.")
    return path


def _merged(base: Table, over: Table) -> Table:
    both = [key for key in over if isinstance(base.get(key), dict) and isinstance(over[key], dict)]
    return base | over | {key: _merged(base[key], over[key]) for key in both}


def _parsed(change: str) -> Table:
    """`a.b=1` as `{"a": {"b": 1}}`."""
    key, equals, text = change.partition("=")
    if not equals:
        raise UsageError("bad_recipe", f"{spelled('settings')} takes KEY=VALUE, not {change!r}.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text.strip()  # Shells eat quotes, so a bare word is a string.
    first, *inner = key.strip().split(".")
    for word in reversed(inner):
        value = {word: value}
    return {first: value}


def _for_members(change: Table, members: Table) -> Table:
    """A change to a member setting is one to every member, unless it names one that the recipe has."""
    [(key, value)] = change.items()
    if key == "members":
        if not isinstance(value, dict):
            raise UsageError("bad_recipe", f"To keep some of the members, set only={value}.")
        _chosen(members, list(value))
    return {"members": dict.fromkeys(members, change)} if key in MemberSettings.model_fields else change


def _chosen(members: Table, only: Any) -> Table:
    names = [str(name).strip() for name in (only if isinstance(only, list) else str(only).split(","))]
    for name in names:
        if name not in members:
            raise UsageError("bad_recipe", f"The recipe has no member {name!r}. It has: {', '.join(members)}.")
    return {name: own for name, own in members.items() if name in names}
