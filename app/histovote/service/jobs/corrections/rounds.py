"""The record of the latest round of training."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from histovote.model.results import Identity
from histovote.records import Record
from histovote.service.errors import Cause, HttpError
from histovote.service.jobs.slides.records import State
from histovote.service.jobs.workspace import Workspace
from histovote.slides.outputs.folder import read_record, write_record

INTERRUPTED = Cause(
    code="interrupted", message="The service stopped during training. The labels are kept: train again."
)


class Step(Record):
    step: str = "Waiting"
    fraction: float = 0
    """Of the whole round."""


class HeldBack(Record):
    """The labelled tiles of one class."""

    tiles: int
    before: int
    """How many the base model classifies correctly."""
    after: int
    """How many are classified correctly when they are held back from training."""


class Round(Record):
    id: str
    base: str
    """The version that is corrected. Every round starts from it, with all labels."""
    slide: str | None = None
    """A slide to redraw first, even if it has no labels."""
    state: State = "queued"
    progress: Step = Step()
    error: Cause | None = None
    model: Identity | None = None
    """The new version, once it is published."""
    classes: list[str] = Field(default_factory=list)
    held_back: dict[str, HeldBack] = Field(default_factory=dict)
    changed: dict[str, int] = Field(default_factory=dict)
    """For each slide that was redrawn, how many of its tiles changed class."""
    notes: list[str] = Field(default_factory=list)


@dataclass(frozen=True)
class Rounds:
    workspace: Workspace

    def latest(self) -> Round | None:
        return read_record(self._file, Round)

    def start(self, round: Round) -> None:
        with self.workspace.locked():
            if (latest := self.latest()) and latest.state in ("queued", "running"):
                raise HttpError(409, "busy", "A model is being trained. Wait for it to finish.")
            write_record(self._file, round)
        self.workspace.notify()

    def update(self, **changes: Any) -> None:
        with self.workspace.locked():
            if latest := self.latest():
                write_record(self._file, latest.model_copy(update=changes))

    @property
    def _file(self) -> Path:
        return self.workspace.root / "training.json"
