"""Progress of a long run, with the time left for all of it: on standard error, or to a callback."""

import shutil
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import monotonic
from typing import Self

Advance = Callable[[int], object]
"""Is called with how many more items are done. Any thread may call it."""

_FIRST_S = 0.7
_REDRAW_S = 0.25
_LOG_LINE_S = (5, 60)
"""Off a terminal, the least and the most time between two lines of one step."""


def ignore(_: int) -> None:
    """The `Advance` of a caller who wants no progress."""


@dataclass(frozen=True)
class Status:
    step: str
    done: int
    total: int | None
    unit: str
    fraction: float
    """Of the whole run."""
    seconds_left: float | None
    """For the whole run. None until some work is done."""

    def __str__(self) -> str:
        count = f"{self.done:,}" + (f" of {self.total:,}" if self.total else "")
        step = f"{self.step}: {count} {self.unit}" if self.total or self.done else self.step
        left = "" if self.seconds_left is None else f", about {_duration(self.seconds_left)} left"
        return f"{step} ({self.fraction:.0%} of the run{left})"


class Progress:
    """A run of steps. `plan` gives each step's name, in order, and its rough cost in any one unit.

        with Progress({"Reading": 1, "Embedding": 9}) as progress:
            read(paths, progress.step("Reading", len(paths)))

    Without a plan, each step is the whole run. Inside `with`, a terminal gets one line that is redrawn, and a log
    gets a line now and then. A `callback` gets every change instead, and may raise to stop the run.
    """

    def __init__(
        self,
        plan: Mapping[str, float] | None = None,
        *,
        callback: Callable[[Status], object] | None = None,
        quiet: bool = False,
    ) -> None:
        self.plan = dict(plan or {})
        """It may be changed during the run, when costs become known."""
        self._callback = callback
        self._shown = not (quiet or callback)
        self._lock = threading.RLock()
        self._ended = threading.Event()
        self._drawn = 0
        self._started = self._step_started = monotonic()
        self._step, self._done, self._unit = next(iter(self.plan), "Starting"), 0, ""
        self._total: int | None = None

    def __enter__(self) -> Self:
        if self._shown:
            threading.Thread(target=self._show, name="histovote-progress", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._ended.set()
            self._draw("")

    def step(self, name: str, total: int | None = None, unit: str = "tiles") -> Advance:
        """Start a step. Those before it in the plan count as done. Returns `advance`."""
        with self._lock:
            self._step, self._total, self._unit, self._done, self._step_started = name, total, unit, 0, monotonic()
        self.advance(0)
        return self.advance

    def advance(self, count: int = 1) -> None:
        with self._lock:
            self._done += count
        if self._callback:
            self._callback(self.status())

    def status(self) -> Status:
        with self._lock:
            now, plan = monotonic(), self.plan if self._step in self.plan else {self._step: 1.0}
            costs, place = list(plan.values()), list(plan).index(self._step)
            share = min(1, self._done / self._total) if self._total else 0
            spent = sum(costs[:place]) + share * costs[place]
            left = None
            if spent:
                pace = (now - self._started) / spent
                step_seconds = (now - self._step_started) / share if share else pace * costs[place]
                left = (1 - share) * step_seconds + pace * sum(costs[place + 1 :])
            return Status(self._step, self._done, self._total, self._unit, spent / (sum(costs) or 1), left)

    def say(self, text: str, *, err: bool = True) -> None:
        """Print a line, on standard error or standard output, without mixing it into the progress line."""
        with self._lock:
            self._draw("")
            print(text, file=sys.stderr if err else sys.stdout, flush=True)

    def _show(self) -> None:
        wait, due, last = _FIRST_S, 0.0, None
        while not self._ended.wait(wait):
            with self._lock:
                if self._ended.is_set():
                    return
                wait, status, now = _REDRAW_S, self.status(), monotonic()
                news = status.step, status.seconds_left is None
                if sys.stderr.isatty():
                    self._draw(str(status)[: shutil.get_terminal_size().columns - 1])
                elif now >= due or news != last:
                    self.say(str(status))
                    least, most = _LOG_LINE_S
                    due, last = now + min(most, max(least, (now - self._started) / 10)), news

    def _draw(self, text: str) -> None:
        if text or self._drawn:
            print(f"\r{'':{self._drawn}}\r{text}", end="", file=sys.stderr, flush=True)
            self._drawn = len(text)


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{round(seconds / 60)} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"
