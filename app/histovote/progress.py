"""Progress of a long run, a step at a time: on standard error, or to a callback."""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

Advance = Callable[[int], object]
"""Is called with how many more items are done. Any thread may call it."""

_DELAY_S = 0.7
_LOG_INTERVAL_S = 30


def ignore(_: int) -> None:
    """The `Advance` of a caller who wants no progress."""


@dataclass(frozen=True)
class Status:
    step: str
    done: int = 0
    total: int | None = None

    @property
    def fraction(self) -> float:
        """Of this step."""
        return min(1, self.done / self.total) if self.total else 0


class Progress:
    """Shows each step as a bar. A `callback` gets every change instead, and may raise to stop the run."""

    def __init__(self, *, callback: Callable[[Status], object] | None = None, quiet: bool = False) -> None:
        self._callback, self._hidden = callback, quiet or callback is not None
        self._lock, self._status = threading.Lock(), Status("Starting")
        self._bar: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def step(self, name: str, total: int | None = None, unit: str = "tiles") -> Advance:
        """End the last step and start another. Returns `advance`."""
        with self._lock:
            self.__exit__()
            self._status, self._bar = Status(name, 0, total), None if self._hidden else _bar(name, total, unit)
        self.advance(0)
        return self.advance

    def advance(self, count: int = 1) -> None:
        with self._lock:
            status = self._status = replace(self._status, done=self._status.done + count)
            if self._bar is not None:
                self._bar.update(count)
        if self._callback:
            self._callback(status)

    def say(self, text: str, *, err: bool = True) -> None:
        """Print a line, on standard error or standard output, without mixing it into the bar."""
        with self._lock:
            if self._bar is not None and _redraws():
                self._bar.clear()
            print(text, file=sys.stderr if err else sys.stdout, flush=True)


def _redraws() -> bool:
    return sys.stderr.isatty() or "ipykernel" in sys.modules


def _bar(name: str, total: int | None, unit: str) -> Any:
    from tqdm import tqdm

    if not _redraws():
        line = "{desc}: {n:,} of {total:,} {unit}, {remaining} left\n" if total else "{desc}\n"
        seldom = dict.fromkeys(("delay", "mininterval", "maxinterval"), _LOG_INTERVAL_S)
        return tqdm(desc=name, total=total, unit=unit, leave=False, bar_format=line, **seldom)
    shape, delay = (None, _DELAY_S) if total else ("{desc}", 0)
    return tqdm(desc=name, total=total, unit=f" {unit}", leave=False, bar_format=shape, delay=delay)
