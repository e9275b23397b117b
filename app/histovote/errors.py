"""The errors that histovote raises on purpose. The CLI and the service each translate them in one place."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Self

# The flags that are not their keyword with dashes.
_FLAGS = {
    "columns": "column",
    "encoders": "encoder",
    "mapping": "map",
    "parent": "from",
    "pooling": "pool",
    "ratios": "ratio",
    "settings": "set",
    "zones": "zone",
}
_on_command_line = False


def as_flag(option: str) -> str:
    return "--" + _FLAGS.get(option, option).replace("_", "-")


def spelled(option: str) -> str:
    """An option, given by its name in Python, as this process's user types it: `tile_mpp=`, or `--tile-mpp`."""
    return as_flag(option) if _on_command_line else f"{option}="


def spelled_setting(change: str) -> str:
    """A recipe's setting, such as `coverage=0.95`, as this process's user changes it."""
    return f"--set {change}" if _on_command_line else f"settings=[{change!r}]"


@contextmanager
def command_line(active: bool = True) -> Iterator[None]:
    """Meanwhile every thread spells options as flags, or if it is not `active` as keywords."""
    global _on_command_line
    before, _on_command_line = _on_command_line, active
    try:
        yield
    finally:
        _on_command_line = before


class HistovoteError(Exception):
    """A failure with a stable `code` for programs and a `message` that names the cause for people.

    `option` is the setting that mends it, by its name in Python. `advice` says how, with `{}` for that name.
    """

    def __init__(self, code: str, cause: str, option: str | None = None, advice: str = "Give it with {}.") -> None:
        super().__init__(code, cause, option, advice)
        self.code, self.option = code, option
        self._cause, self._advice = cause, advice

    @property
    def message(self) -> str:
        return self.worded(spelled)

    def worded(self, spell: Callable[[str], str]) -> str:
        """The message, with its option as one interface spells it."""
        return f"{self._cause} {self._advice.format(spell(self.option))}" if self.option else self._cause

    def __copy__(self) -> Self:
        """Without the traceback, which holds whole images. Once Dask is imported, a plain copy would keep it."""
        fresh = type(self).__new__(type(self), *self.args)
        vars(fresh).update(vars(self))
        return fresh

    def __str__(self) -> str:
        return self.message

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.code!r}, {self.message!r})"


class InputError(HistovoteError):
    """An image, a slide or a set of labelled tiles can't be used."""


class UsageError(HistovoteError):
    """An option, a setting or a name is wrong."""


class NotFoundError(HistovoteError):
    """No registry holds that model, version or alias."""


class ModelError(HistovoteError):
    """A version is corrupt, fails its checks or can't be written."""


class DeviceError(HistovoteError):
    """The device that was asked for doesn't work."""


def refuse_unknown(keywords: Iterable[str]) -> None:
    """For those that a call was given and does not take. Some are the name of a flag whose keyword differs."""
    for keyword in keywords:
        meant = next((option for option, flag in _FLAGS.items() if flag == keyword), None)
        raise UsageError("bad_option", f"There is no option {keyword}=.", meant, "Did you mean {}?")
