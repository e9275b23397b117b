"""`histovote.calibrate`"""

from typing import Any

from histovote.api.arguments import UNPUBLISHED, AnyModel, Labelled, Tiles, destination, opened, version_of
from histovote.calibration.recalibrate import recalibrate
from histovote.names import DEFAULT_MODEL
from histovote.progress import Progress
from histovote.recipes.workflow import Trained, TrainRequest
from histovote.registry import Registry
from histovote.runtime.threads import one_blas_thread


@one_blas_thread()
def calibrate(
    data: Tiles,
    model: AnyModel = DEFAULT_MODEL,
    *,
    name: str | None = None,
    coverage: float | None = None,
    seed: int = 0,
    **options: Any,
) -> Trained:
    """Publish a version with the same members, whose probabilities and verdicts are fitted to these tiles.

    `name` defaults to the model's own, or to NAME-calibrated for a bundled one. An unpublished model stays so.
    A slide model is fitted to a table and its `slides`. `options` are those of `evaluate`.
    """
    given = Labelled.of(data, options)
    source = version_of(model, users := Registry(given.registry))
    if name is None and source.name != UNPUBLISHED:
        bundled = source.name in users.names() and users.is_bundled(source.name)
        name = f"{source.name}-calibrated" if bundled else source.name
    request = TrainRequest(*destination(name, given.registry))
    if given.are_slides(source):
        from histovote.slide_models import workflow

        with given.cases(slide_model := source.open_slide_model(), {"seed": seed}) as cases:
            return workflow.calibrate(slide_model, cases, request, coverage)
    with given.tiles("all") as tiles, Progress() as progress:
        matched = tiles.match(source.card().classes, given.mapping)
        progress.say(f"Calibrating {source} on {len(matched):,} tiles")
        with opened(model, users, given.device) as loaded:
            return recalibrate(loaded, matched, request, coverage, seed, progress)
