"""Model names, aliases and the `name@...` references made of them."""

import re

from histovote.errors import NotFoundError, UsageError
from histovote.safe_paths import is_windows_device

DEFAULT_ALIAS = "default"

_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,62}[A-Za-z0-9])?")
_ALIAS = re.compile(r"[A-Za-z][A-Za-z0-9._-]{0,63}")
_NUMBER = re.compile(r"[1-9][0-9]{0,8}")


def is_name(text: str) -> bool:
    """Whether `text` can name a model: one folder, on every platform, and one segment of a URL."""
    return bool(_NAME.fullmatch(text)) and not is_windows_device(text)


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def check_name(name: str, kind: str = "a model") -> None:
    if is_windows_device(name):
        raise UsageError("bad_name", f"{name!r} can't name {kind}, because Windows reserves it.")
    if not is_name(name):
        raise UsageError(
            "bad_name",
            f"{name!r} can't name {kind}. Use up to 64 letters, digits, '.', '_' and '-', "
            "with a letter or a digit at each end.",
        )


def check_alias(alias: str) -> None:
    if not _ALIAS.fullmatch(alias):
        raise UsageError(
            "bad_alias", f"{alias!r} can't be an alias. Use a letter, then up to 63 letters, digits, '.', '_' and '-'."
        )


def parse_ref(ref: str) -> tuple[str, int | str]:
    """Split a reference into the model's name and a version number or an alias."""
    name, at, selector = ref.partition("@")
    if is_name(name):
        if not at:
            return name, DEFAULT_ALIAS
        if is_number(selector):
            return name, int(selector)
        if _ALIAS.fullmatch(selector):
            return name, selector
    raise NotFoundError("model_not_found", f"{ref[:140]!r} names no model. Write name, name@3 or name@alias.")
