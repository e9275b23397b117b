"""`histovote.evaluate`"""

import os
from pathlib import Path
from typing import Any

from histovote.api.arguments import AnyModel, Labelled, StrPath, Tiles, opened, report_folder, version_of
from histovote.evaluation.outcome import Evaluation
from histovote.evaluation.report import write_report
from histovote.evaluation.scoring import score_labelled
from histovote.names import DEFAULT_MODEL, FusionRule
from histovote.progress import Progress
from histovote.registry import Registry
from histovote.runtime.threads import one_blas_thread


@one_blas_thread()
def evaluate(
    data: Tiles,
    model: AnyModel = DEFAULT_MODEL,
    *,
    part: str | None = None,
    fusion: FusionRule | None = None,
    out: StrPath | None = None,
    private: bool = False,
    **options: Any,
) -> Evaluation:
    """Measure a model on labelled tiles, or a slide model on a table and its `slides`.

    A report is written only to `out`. Tiles that can't be read are left out, with a warning, and listed in the result's
    `predictions.unreadable`. `options` are `device` and `registry`, and those that say how to read the data: `labels`,
    `groups`, `mapping`, `group_by`, `exclude`, `columns`, `grades`, `mpp`, `slides`, `target`, `survival`, `scheduler`.
    """
    given = Labelled.of(data, options)
    models, mapping = Registry(given.registry), given.mapping
    version = version_of(model, models)
    private = private or bool(out and Path(out).resolve().is_relative_to(models.root.resolve()))
    if given.are_slides(version):
        from histovote.slide_models import workflow

        with given.cases(slide_model := version.open_slide_model(), {"fusion": fusion}) as source:
            return workflow.evaluate(slide_model, source, part or "test", report_folder(out), private)
    with given.tiles(part) as tiles, Progress() as progress:
        matched, folder = tiles.match(version.card().classes, mapping), report_folder(out)
        renamed = (f"The data's {ours} is counted as {theirs}." for ours, theirs in (mapping or {}).items())
        notes = [f"The model is {version}, {version.digest()}.", *matched.notes, *renamed]
        named = isinstance(data, str | os.PathLike) and not private and f" on {Path(data).resolve().name}"
        with opened(model, models, given.device) as loaded:
            advance = progress.step(f"Classifying with {version}", len(matched))
            predictions = score_labelled(loaded, matched, fusion=fusion, skip_unreadable=True, progress=advance)
        progress.step("Computing the figures")
        metrics = write_report(folder, predictions, title=f"{version}{named or ''}", notes=notes, private=private)
    return Evaluation(str(version), metrics, [], folder, predictions)
