"""What `evaluate`, `train` and `calibrate` return: figures, as values, lines of text and tables."""

import html
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from histovote.errors import UsageError
from histovote.evaluation.predictions import MODEL, Predictions
from histovote.evaluation.report import figure_lines

if TYPE_CHECKING:
    import pandas as pd

_MOST_CLASSES_SHOWN = 20


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    title: str
    metrics: dict[str, Any]
    """The main figures, as a card keeps them. Empty where nothing could be held back to measure on."""
    notes: list[str]
    report: Path | None
    """The folder of `report.html`, if one was written."""
    predictions: Predictions | None

    def lines(self) -> list[str]:
        figures = figure_lines(self.metrics) if self.predictions else []
        return [*self.notes, *figures, *([f"Report: {self.report / 'report.html'}"] if self.report else [])]

    def to_frame(self) -> "pd.DataFrame":
        """A row for each prediction, with the columns of the report's `predictions.csv`.

        The index is that of the data frame that was given, or each image's place in its list.
        """
        import pandas as pd

        found = self.measured()
        return pd.DataFrame(found.columns(), pd.Index(found.index) if found.index else None)

    def confusion(self) -> "pd.DataFrame":
        """Counts, with a row for each true class and a column for each predicted one."""
        import pandas as pd

        found = self.measured()
        true, given = (pd.Categorical.from_codes(each, found.classes) for each in (found.truth, found.of(MODEL)[1]))
        return pd.crosstab(true, given, rownames=["true"], colnames=["predicted"], dropna=False)

    def __repr__(self) -> str:
        return "\n".join([self.title, *self.lines()])

    def _repr_html_(self) -> str:
        title, text = html.escape(self.title), html.escape("\n".join(self.lines()))
        shown = self.predictions and len(self.predictions.classes) <= _MOST_CLASSES_SHOWN
        table = self.confusion().to_html() if shown else ""
        return f'<b>{title}</b><pre style="white-space: pre-wrap">{text}</pre>{table}'

    def measured(self) -> Predictions:
        if not self.predictions:
            raise UsageError("not_measured", "There were too few examples to hold any back, so nothing was measured.")
        return self.predictions
