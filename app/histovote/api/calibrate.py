"""`histovote.calibrate`"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from histovote.api.arguments import (
    UNPUBLISHED,
    AnyModel,
    StrPath,
    Tiles,
    destination,
    labelled_tiles,
    opened,
    version_of,
)
from histovote.calibration.recalibrate import recalibrate
from histovote.evaluation.report import REPORT_FOLDER
from histovote.names import DEFAULT_MODEL, DeviceChoice
from histovote.progress import Progress
from histovote.registry import Registry
from histovote.training.workflow import Trained, TrainRequest


def calibrate(
    data: Tiles,
    model: AnyModel = DEFAULT_MODEL,
    *,
    name: str | None = None,
    labels: Iterable[object] | None = None,
    groups: Iterable[object] | None = None,
    mapping: Mapping[str, str] | None = None,
    group_by: str | None = None,
    exclude: Sequence[str] = (),
    columns: Mapping[str, str] | None = None,
    coverage: float | None = None,
    mpp: float | None = None,
    seed: int = 0,
    slides: StrPath | Iterable[StrPath] | None = None,
    target: str | None = None,
    survival: str | Sequence[str] | None = None,
    scheduler: Any = None,
    device: DeviceChoice = "auto",
    registry: StrPath | None = None,
) -> Trained:
    """Publish a version with the same members, whose probabilities and verdicts are fitted to these tiles.

    `name` defaults to the model's own, or to NAME-calibrated for a bundled one. An unpublished model stays so.
    A slide model is fitted to a table and its `slides`.
    """
    users = Registry(registry)
    source = version_of(model, users)
    if name is None and source.name != UNPUBLISHED:
        bundled = source.name in users.names() and users.is_bundled(source.name)
        name = f"{source.name}-calibrated" if bundled else source.name
    name, models = destination(name, registry)
    if source.is_slide_model or slides or target or survival:
        from histovote.api.patients import LabelledSlides

        unused = {"labels": labels, "groups": groups, "group_by": group_by, "exclude": exclude, "seed": seed}
        table = LabelledSlides(data, slides, target, survival, columns, mpp, scheduler, device, users, unused)
        return table.calibrate(source.open_slide_model(), mapping, TrainRequest(name, models), coverage)
    reading: dict[str, Any] = {"group_by": group_by, "exclude": exclude, "columns": columns}
    with labelled_tiles(data, "all", mpp, labels, groups, **reading) as tiles, Progress() as progress:
        matched = tiles.match(source.card().classes, mapping)
        progress.say(f"Calibrating {source} on {len(matched):,} tiles")
        with opened(model, models, device) as loaded:
            done = recalibrate(loaded, matched, models, name, coverage=coverage, seed=seed, progress=progress)
    report = done.version.folder / REPORT_FOLDER if done.metrics else None
    return Trained(str(done.version), done.metrics, done.notes, report, done.predictions, version=done.version)
