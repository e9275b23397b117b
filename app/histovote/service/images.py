"""A request's images on their way through the batcher."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from histovote.imaging.decode import Source
from histovote.imaging.resample import MAX_MPP, MIN_MPP
from histovote.imaging.windows import Windows
from histovote.model.model import Model
from histovote.model.results import Result
from histovote.model.scores import Scores
from histovote.names import FusionRule
from histovote.records import Record
from histovote.service.admission import Reservation

Mpp = Annotated[float, Field(ge=MIN_MPP, le=MAX_MPP)]


class Options(Record):
    """How a request wants its images classified."""

    fusion: FusionRule | None = None
    """How members are combined. By default, the model's own rule."""
    mpp: Mpp | None = None
    """The images' micrometres per pixel, in place of what their files say."""
    cascade: bool = False
    """Let the cheapest member answer alone when it is sure."""
    grid: bool = False
    """Add each window's answer, for an image larger than a tile."""


@dataclass(eq=False, slots=True)
class Item:
    """One image of a job."""

    job: "Job"
    index: int
    name: str | None
    source: Source
    windows: Windows | None = None
    scores: dict[int, Scores] = field(default_factory=dict)


Turn = tuple[Item, int]
"""An image and the number of one of its windows. The turn of window 0 also decodes the image."""


class Job:
    """Made on the event loop. From then on it changes only under the batcher's lock."""

    def __init__(
        self, model: Model, images: Iterable[tuple[int, str | None, Source]], options: Options, reservation: Reservation
    ) -> None:
        self.model = model
        self.options = options
        self.reservation = reservation
        self.waiting: deque[Turn] = deque((Item(self, *image), 0) for image in images)
        self.running = 0
        self.queued_at: float | None = time.perf_counter()
        """None once its first batch has begun."""
        self.results: list[Result] = []
        self.error: Exception | None = None
        self.done = asyncio.Event()
        self.loop = asyncio.get_running_loop()
