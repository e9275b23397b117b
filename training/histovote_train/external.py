"""Tests a finished model on labelled tiles from elsewhere, for its card. They choose nothing."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from histovote.data.labelled import LabelledTiles, read_labelled
from histovote.evaluation.report.contents import compute_report
from histovote.evaluation.report.main_figures import summarise
from histovote.evaluation.scoring import score_labelled
from histovote.model.model import Model
from histovote.training.workflow import Assembled
from histovote_train.config.settings import External
from histovote_train.fitting.progress import say


def read_external(settings: External, classes: tuple[str, ...]) -> LabelledTiles:
    data = read_labelled(Path(settings.path).expanduser(), settings.group_by)
    return (data.at_scale(settings.mpp) if settings.mpp else data).match(classes, settings.map)


def with_external_figures(done: Assembled, sets: dict[str, LabelledTiles]) -> Assembled:
    """Adds each set's figures to the card's `metrics.external`, and a sentence on it to its caveats."""
    if not sets:
        return done
    figures = {}
    with Model(done.folder, done.card, "cpu") as model:
        for name, data in sets.items():
            say(f"Testing on {name}")
            predictions = score_labelled(model, data, skip_unreadable=True)
            figures[name] = summarise(compute_report(predictions, name, {}, (), private=True))
    added = {"external": figures, "caveats": [_sentence(name, each) for name, each in figures.items()]}
    card = done.card.model_copy(update={"metrics": done.card.metrics | added})
    return replace(done, card=card, predictions=done.predictions and replace(done.predictions, card=card))


def _sentence(name: str, figures: dict[str, Any]) -> str:
    interval, right = figures["accuracy_interval"], figures["confident_accuracy"]
    return (
        f"On {figures['tiles']:,} images of {name}, it is {figures['accuracy']:.1%} right"
        + (f" (95% interval {interval[0]:.1%} to {interval[1]:.1%})" if interval else "")
        + f". {figures['confident']:.1%} are confident"
        + ("." if right is None else f", and {right:.1%} of those are right.")
    )
