"""What a model says of an image: the same records in Python, on the command line and over HTTP."""

from collections.abc import KeysView, Mapping
from typing import Any, Literal

from histovote.errors import HistovoteError
from histovote.imaging.windows import MppSource
from histovote.names import FusionRule, Verdict
from histovote.records import Record


class Vote(Record):
    """A raw answer."""

    label: str
    probabilities: dict[str, float]


class MemberVote(Vote):
    """One member's raw answer."""

    abstained: bool
    """It was trained to abstain on unfamiliar colours, and did: its label means nothing, and `majority` ignores it."""


class Scale(Record):
    """How the image was fitted to the model's tile."""

    mpp: float | None
    """The micrometres per pixel that the image was taken to have."""
    source: MppSource
    """Where that came from. `none`: the model has no scale, and resized the whole image."""
    windows: int


class Window(Record):
    """One window's answer, and where it lies in the image's own pixels."""

    x: int
    y: int
    width: int
    height: int
    verdict: Verdict
    label: str | None
    probabilities: dict[str, float]
    plausible: list[str] | None = None
    reason: str | None = None
    """Both as in a `Result`."""


class Grid(Record):
    """Every window's answer, row by row."""

    rows: int
    cols: int
    windows: list[Window]


class Failure(Record):
    """Why an image has no answer."""

    code: str
    message: str


class Result(Record):
    """The answer for one image. A key that does not apply is null."""

    index: int
    """The image's place among those sent, from 0."""
    source: str | None
    """Its file's name, where it has one."""
    status: Literal["ok", "error"]
    verdict: Verdict | None = None
    label: str | None = None
    """The likeliest class. Null when the verdict is `mixed` or `rejected`."""
    probabilities: dict[str, float] | None = None
    """The chosen fusion rule's, calibrated."""
    plausible: list[str] | None = None
    """The conformal set, likeliest first. Null where there was too little data to calibrate."""
    members: dict[str, MemberVote] | None = None
    """The raw answer of each member that ran."""
    fused: dict[FusionRule, Vote] | None = None
    """The raw answer of each fusion rule."""
    scale: Scale | None = None
    composition: dict[str, float] | None = None
    """For an image two or more tiles across: each class's share of the windows that were not rejected."""
    rejected_share: float | None = None
    """For such an image: the share of its windows that were rejected."""
    grid: Grid | None = None
    """Only on request."""
    reason: str | None = None
    """Why the image was rejected. Or why it is not `confident`: it is partly unread, at the wrong scale or unlike."""
    error: Failure | None = None

    def keys(self) -> KeysView[str]:
        return vars(self).keys()

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]


# So that `pandas.DataFrame(results)` has a column for each field.
Mapping.register(Result)


class Identity(Record):
    """The version that answered."""

    name: str
    version: int
    digest: str


class Prediction(Record):
    """The answers to one request, in the order of its files."""

    model: Identity
    fusion: FusionRule
    results: list[Result]


def failed(index: int, source: str | None, error: HistovoteError) -> Result:
    """The result for an image that can't be used."""
    return Result(index=index, source=source, status="error", error=Failure(code=error.code, message=error.message))
