"""`histovote.evaluate`"""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from histovote.api.arguments import AnyModel, StrPath, Tiles, labelled_tiles, opened, report_folder, version_of
from histovote.evaluation.outcome import Evaluation
from histovote.evaluation.report import write_report
from histovote.evaluation.scoring import score_labelled
from histovote.names import DEFAULT_MODEL, DeviceChoice, FusionRule
from histovote.progress import Progress
from histovote.registry import Registry


def evaluate(
    data: Tiles,
    model: AnyModel = DEFAULT_MODEL,
    *,
    labels: Iterable[object] | None = None,
    groups: Iterable[object] | None = None,
    mapping: Mapping[str, str] | None = None,
    group_by: str | None = None,
    exclude: Sequence[str] = (),
    columns: Mapping[str, str] | None = None,
    grades: Sequence[str] = (),
    part: str | None = None,
    fusion: FusionRule | None = None,
    mpp: float | None = None,
    out: StrPath | None = None,
    private: bool = False,
    slides: StrPath | Iterable[StrPath] | None = None,
    target: str | None = None,
    survival: str | Sequence[str] | None = None,
    scheduler: Any = None,
    device: DeviceChoice = "auto",
    registry: StrPath | None = None,
) -> Evaluation:
    """Measure a model on labelled tiles, or a slide model on a table and its `slides`.

    A report is written only to `out`. Tiles that can't be read are left out, with a warning, and listed in the result's
    `predictions.unreadable`.
    """
    models = Registry(registry)
    version = version_of(model, models)
    private = private or bool(out and Path(out).resolve().is_relative_to(models.root.resolve()))
    if version.is_slide_model or slides or target or survival:
        from histovote.api.patients import LabelledSlides

        unused = {
            "labels": labels,
            "groups": groups,
            "group_by": group_by,
            "exclude": exclude,
            "grades": grades,
            "fusion": fusion,
        }
        table = LabelledSlides(data, slides, target, survival, columns, mpp, scheduler, device, models, unused)
        return table.evaluate(version.open_slide_model(), mapping, part, report_folder(out), private)
    reading: dict[str, Any] = {"group_by": group_by, "exclude": exclude, "columns": columns, "grades": grades}
    with labelled_tiles(data, part, mpp, labels, groups, **reading) as tiles, Progress() as progress:
        matched, folder = tiles.match(version.card().classes, mapping), report_folder(out)
        renamed = (f"The data's {ours} is counted as {theirs}." for ours, theirs in (mapping or {}).items())
        notes = [f"The model is {version}, {version.digest()}.", *matched.notes, *renamed]
        named = isinstance(data, str | os.PathLike) and not private and f" on {Path(data).resolve().name}"
        with opened(model, models, device) as loaded:
            advance = progress.step(f"Classifying with {version}", len(matched))
            predictions = score_labelled(loaded, matched, fusion=fusion, skip_unreadable=True, progress=advance)
        progress.step("Computing the figures")
        metrics = write_report(folder, predictions, title=f"{version}{named or ''}", notes=notes, private=private)
    return Evaluation(str(version), metrics, [], folder, predictions)
