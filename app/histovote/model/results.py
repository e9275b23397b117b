"""What a model says of an image: the same records and rows in Python, on the command line and over HTTP."""

from collections import Counter
from collections.abc import Iterable, Iterator, KeysView, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from histovote.errors import HistovoteError
from histovote.imaging.windows import MppSource
from histovote.names import FusionRule, Verdict
from histovote.records import Record

if TYPE_CHECKING:
    import pandas as pd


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


POSITION = ("x", "y", "width", "height")


def columns(classes: Sequence[str], grid: bool = False) -> list[str]:
    return [
        *("source", "status", "verdict", "label", "plausible"),
        *(f"{kind}_{name}" for kind in ("prob", "share") for name in classes),
        *("rejected_share", "mpp", "mpp_source", "windows", "reason", "error_code", "error_message"),
        *(POSITION if grid else ()),
    ]


def rows(result: Result, header: Sequence[str]) -> Iterator[list[Any]]:
    """An image's row under these `columns`. Its windows' rows follow it, if it has a grid."""
    cells = _cells(result) | {f"share_{name}": share for name, share in (result.composition or {}).items()}
    if result.scale:
        cells |= {"mpp": result.scale.mpp, "mpp_source": result.scale.source, "windows": result.scale.windows}
    if result.error:
        cells |= {"error_code": result.error.code, "error_message": result.error.message}
    origin = {"source": result.source, "status": result.status}
    for row in [cells, *(origin | _cells(window) for window in (result.grid.windows if result.grid else ()))]:
        yield [row.get(column) for column in header]


def _cells(answer: Result | Window) -> dict[str, object]:
    """What was rejected gets no probabilities: they mean nothing, and would count in a column's average."""
    if answer.verdict == "rejected":
        return vars(answer) | {"plausible": None}
    probabilities = {f"prob_{name}": value for name, value in (answer.probabilities or {}).items()}
    return vars(answer) | {"plausible": ";".join(answer.plausible or ()) or None} | probabilities


class Results(list[Result]):
    """A list of results, one an image, which also gives them as a data frame and as arrays."""

    def __init__(self, results: Iterable[Result] = (), classes: Sequence[str] = (), row_names: Any = None) -> None:
        super().__init__(results)
        self.classes, self._row_names = list(classes), row_names

    def __getitem__(self, place: Any) -> Any:
        found = super().__getitem__(place)
        return Results(found, self.classes, self._row_names) if isinstance(place, slice) else found

    @property
    def probabilities(self) -> NDArray[np.float64]:
        """`[N,C]`, in the order of `classes`. NaN for an image that failed or was rejected."""
        found = [[cells.get(f"prob_{name}") for name in self.classes] for cells in map(_cells, self)]
        return np.array(found, np.float64).reshape(len(self), len(self.classes))

    @property
    def labels(self) -> NDArray[np.object_]:
        """None where an image has no label."""
        return np.array([result.label for result in self], object)

    @property
    def verdicts(self) -> NDArray[np.object_]:
        """None where an image failed."""
        return np.array([result.verdict for result in self], object)

    def to_frame(self) -> "pd.DataFrame":
        """The columns of `predict --format csv`. Results for a Series or a data frame have its index."""
        import pandas as pd

        header = columns(self.classes, any(result.grid for result in self))
        frame = pd.DataFrame([row for result in self for row in rows(result, header)], columns=header)
        if self._row_names is not None and len(frame) == len(self):
            frame.index = self._row_names[[result.index for result in self]]
        shares = [name for name in header if name.startswith(("prob_", "share_")) or name in ("rejected_share", "mpp")]
        counts = [name for name in header if name in ("windows", *POSITION)]
        return frame.astype(dict.fromkeys(shares, "float64") | dict.fromkeys(counts, "Int64"))

    def _repr_html_(self) -> str:
        counts = Counter(result.verdict or "failed" for result in self).most_common()
        summary = ", ".join(f"{count:,} {verdict}" for verdict, count in counts)
        frame = self.to_frame().dropna(axis=1, how="all")
        table = frame.where(frame.notna()).to_html(max_rows=20, na_rep="", float_format="{:.3f}".format)
        return f"<p>{summary}</p>{table}"

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        """Jupyter stores a text form beside the HTML, and a list's would hold every member's answer."""
        printer.text(repr(self.to_frame().dropna(axis=1, how="all")))
