"""The work that callers give to the pipeline, and what they get back."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from histovote.arrays import Pixels
from histovote.errors import InputError
from histovote.imaging.decode import Source
from histovote.imaging.picture import Header
from histovote.imaging.windows import Windows
from histovote.names import Device
from histovote.runtime.tables import Table

Row = TypeVar("Row")

MAX_BATCH = 128

BATCH_SECONDS = 0.04
"""How long a batch should take on a CPU. A new request waits for at most one."""

BACKGROUND_SECONDS = 0.005
"""The same for work that no one is waiting on, so that requests beside it stay quick."""

SLIDE_SECONDS = 0.3
"""The same for a slide whose caller waits for all of it. In batches of a few tiles, it takes an eighth longer."""


@dataclass(eq=False)
class BatchSizer:
    """Chooses how many tiles one computation is given at a time, from how long they have been taking."""

    device: Device = "cpu"
    seconds_per_tile: float = BATCH_SECONDS / 4
    seconds: float = BATCH_SECONDS

    def limit(self, background: bool = False) -> int:
        if self.device == "cuda":
            return MAX_BATCH
        seconds = BACKGROUND_SECONDS if background else self.seconds
        return max(1, min(MAX_BATCH, round(seconds / self.seconds_per_tile)))

    def record(self, seconds_per_tile: float) -> None:
        """A slow batch counts for little, since the machine may only have been busy."""
        slower = 0.8 * self.seconds_per_tile + 0.2 * seconds_per_tile
        self.seconds_per_tile = max(1e-6, min(seconds_per_tile, slower))


@dataclass(frozen=True)
class Stage:
    """What is computed for each tile. Callers share a batch when their stages have the same sizer."""

    run: Callable[[Pixels], Any] = field(compare=False)
    """From a batch of tiles to a table (see `tables`) with one row a tile."""
    sizer: BatchSizer = field(default_factory=BatchSizer)


@dataclass(frozen=True)
class TileRange:
    """Tiles `first` to `first + count` of those that `read(start, stop)` gives. Any thread may call `read`."""

    read: Callable[[int, int], Pixels]
    first: int
    count: int

    def __len__(self) -> int:
        return self.count

    def tiles(self, start: int, stop: int) -> Pixels:
        return self.read(self.first + start, self.first + stop)


class PreparedImage(NamedTuple):
    """One image, with its windows laid."""

    number: int
    name: str | None
    windows: Windows


Input = tuple[str | None, Source | TileRange | InputError]
"""An image after its name. An error stands for an image that is already known to be unusable."""

Prepare = Callable[[int, Header], Windows]
"""Decodes the image of this number, and lays its windows. An InputError fails the image, and others its submission."""

Finish = Callable[[list[PreparedImage], Any], Table]
"""From images and their windows' rows to a table with one row an image. Queues with equal ones share a call."""


@dataclass(eq=False)
class Queue(Generic[Table]):
    """What one caller wants done with its images. They run in the order of their submission, and queues take turns."""

    stage: Stage
    prepare: Prepare | None
    finish: Finish[Table]
    background: bool = False
    on_batch: Callable[[int, float], None] | None = None
    """Told the tiles and the seconds of each batch that begins with this queue's work."""
    on_large: Callable[[int], object] = lambda _: None
    """Told the pixels of each large image before it is decoded. It may raise, which fails the submission."""
    submitted: int = 0
    """How many images it has been given. They are numbered from 0."""
    started: float | None = None
    """When its first batch began, by `time.perf_counter`."""
    abandoned: bool = False

    def abandon(self) -> None:
        """End its work at its next turn, with InterruptedError. This takes no lock, so a finaliser may call it."""
        self.abandoned = True


@dataclass(frozen=True)
class Finished(Generic[Table]):
    """A submission's outcome."""

    numbers: list[int]
    """The images that were answered, in order."""
    rows: Table
    """One row for each of them. None if there are none."""
    errors: dict[int, tuple[str | None, InputError]]
    """The others, by number, each after its name."""

    def only(self: "Finished[list[Row]]") -> Row:
        """The answer for a submission of one image. Raises its InputError."""
        for _, error in self.errors.values():
            raise copy(error)
        return self.rows[0]
