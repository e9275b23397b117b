"""`histovote.compare`"""

import html
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from histovote.api.arguments import AnyModel, Labelled, StrPath, Tiles, opened, version_of
from histovote.errors import InputError, UsageError
from histovote.evaluation.comparison import CORRECTNESS_FILE, Candidate, Comparison, Correctness, Pairing, compare_all
from histovote.evaluation.outcome import Evaluation
from histovote.evaluation.predictions import MODEL
from histovote.evaluation.report import REPORT_FOLDER, SCORES_FILE
from histovote.evaluation.scoring import score_labelled
from histovote.model.model import Model
from histovote.model.slide_model import SlideModel
from histovote.progress import Progress
from histovote.registry import Registry
from histovote.slide_models.comparison import SlideComparison, compare_scores, read_scores, stored_scores
from histovote.slide_models.report import SlideEvaluation

if TYPE_CHECKING:
    import pandas as pd


class Comparisons(list[Comparison | SlideComparison]):
    """Each later candidate against the first."""

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame([each.model_dump() for each in self])

    def _repr_html_(self) -> str:
        return "".join(f'<pre style="white-space: pre-wrap">{html.escape(str(each))}</pre>' for each in self)


def compare(
    *candidates: AnyModel | StrPath | Evaluation, data: "Tiles | None" = None, by: Pairing | None = None, **options: Any
) -> Comparisons:
    """Test whether the others are more accurate than the first.

    Each is a model, a report's folder, or what `evaluate` or `train` returned. A model's stored report is used,
    unless `data` is given. A name may end in `:MEMBER`, `:RULE` or `:colour`. Slide models are compared by their AUC
    or c-index, and for them `data` is a table with its `slides`. `options` are those of `evaluate`.
    """
    if len(candidates) < 2:
        raise UsageError("bad_option", "Name two or more to compare.")
    given = Labelled.of(data, options)
    if data is None and (given.group_by or given.exclude or given.columns or given.mapping or given.mpp):
        raise UsageError("bad_option", "The options for reading tiles need tiles.", "data", "Give them with {}.")
    models, wanted = Registry(given.registry), [_parts(each) for each in candidates]
    sources = dict.fromkeys(source for _, source, _ in wanted)
    if data is None:
        found = {source: _stored(source, models) for source in sources}
    elif given.are_slides(*(version_of(source, models) for source in sources)):
        from histovote.slide_models import workflow

        found = {}
        for source in sources:
            with given.cases(slide_model := version_of(source, models).open_slide_model(), {"by": by}) as cases:
                done = workflow.evaluate(slide_model, cases, "test", None, True)
                for line in [*done.notes, *(f"{done.title}: {caveat}" for caveat in done.contents.caveats)]:
                    cases.progress.say(line)
            found[source] = _stored(done, models)
    else:
        found, versions = {}, {source: version_of(source, models) for source in sources}
        with given.tiles(None) as tiles, Progress() as progress:
            matched = {source: tiles.match(own.card().classes, given.mapping) for source, own in versions.items()}
            for source, version in versions.items():
                with opened(source, models, given.device) as model:
                    advance = progress.step(f"Classifying with {version}", len(tiles))
                    found[source] = Correctness.of(score_labelled(model, matched[source], progress=advance))
    if any(of_slides := [isinstance(each, dict) for each in found.values()]):
        if not all(of_slides):
            raise UsageError("not_paired", "A slide model can't be compared with a model for tiles.")
        return Comparisons(compare_scores([(name, found[source], part) for name, source, part in wanted]))
    return Comparisons(compare_all([Candidate(name, found[source], part) for name, source, part in wanted], by))


def _parts(candidate: AnyModel | StrPath | Evaluation) -> tuple[str, Any, str]:
    """Its name, its model or report, and which of that one's predictors is meant."""
    if isinstance(candidate, Evaluation):
        return candidate.title, candidate, MODEL
    if isinstance(candidate, Model | SlideModel):
        return f"{candidate.card.name}@{candidate.card.version}", candidate, MODEL
    source, colon, part = (name := os.fspath(candidate)).rpartition(":")
    return (name, source, part) if colon and source and not Path(name).exists() else (name, name, MODEL)


def _stored(source: str | Model | SlideModel | Evaluation, models: Registry) -> Any:
    """A `Correctness`, or a slide model's scores."""
    if isinstance(source, SlideEvaluation):
        return stored_scores(source.tested)
    if isinstance(source, Evaluation):
        return Correctness.of(source.measured())
    path = source.folder / REPORT_FOLDER if isinstance(source, Model | SlideModel) else Path(source)
    folder = path.parent if path.is_file() and path.stem in ("report", "answers") else path
    if (
        not any((folder / file).is_file() for file in (CORRECTNESS_FILE, SCORES_FILE))
        and len(path.parts) == 1
        and not path.is_file()
    ):
        folder = models.resolve(str(source)).folder / REPORT_FOLDER
    if (folder / SCORES_FILE).is_file():
        return read_scores(folder / SCORES_FILE)
    if not (folder / CORRECTNESS_FILE).is_file():
        raise InputError(
            "no_report",
            f"{source} has no report with {CORRECTNESS_FILE}.",
            "data",
            "Give a folder that `evaluate` wrote, or test models on labelled tiles with {}.",
        )
    return Correctness.read(folder / CORRECTNESS_FILE)
