"""What a correction did to each class, good and bad."""

from collections.abc import Sequence

import numpy as np

from histovote.arrays import Indices
from histovote.model.verdicts import Judgement
from histovote.records import Record

ENOUGH_LABELS = 10
"""For a class to be taught, or an answer confirmed, in full."""
STRAY_LABELS = 4
"""So few corrections of a class may be slips of the brush."""
MANY_LABELS = 15
"""More corrections of a class may reach tiles that truly are of it."""


class ClassEffect(Record):
    name: str
    labelled: int
    """How many tiles were given this label."""
    held_back_before: int
    """How many of those the earlier model had right."""
    held_back_after: int
    """How many the new one has right, when they are held back from it."""
    area_before: float
    area_after: float
    """The share of the compared tiles whose likeliest class it is."""
    exemplars: int
    exemplars_kept: int
    """How many of the model's exemplars of this class keep it, when they are held back and stained like the labels."""


class Effect(Record):
    classes: list[ClassEffect]
    tiles: int
    """How many tiles were compared: the slides' unlabelled ones, or else the labelled ones. None is rejected."""
    uncertain_before: float
    uncertain_after: float
    warnings: list[str]
    """Where a class got worse, or has too few labels."""

    def table(self, whose: str) -> list[str]:
        width = max(len("class"), *(len(each.name) for each in self.classes))
        row = f"{{:{width}}}  {{:>6}}  {{:>12}}  {{:>5}}  {{:>11}}  {{:>6}}  {{:>14}}".format
        lines = [row("class", "labels", "right before", "after", "area before", "after", "exemplars kept")]
        for each in self.classes:
            counts = (each.labelled, each.held_back_before, each.held_back_after) if each.labelled else ("", "", "")
            kept = f"{each.exemplars_kept} of {each.exemplars}" if each.exemplars else ""
            lines.append(row(each.name, *counts, f"{each.area_before:.1%}", f"{each.area_after:.1%}", kept).rstrip())
        uncertain = f"{self.uncertain_before:.0%} were uncertain, and {self.uncertain_after:.0%} are now"
        return [*lines, f"The areas are shares of {self.tiles:,} of {whose} tiles. Of those, {uncertain}."]


def measure_effect(
    names: Sequence[str],
    held_back: tuple[Indices, Indices, Indices],
    exemplars: tuple[Indices, Indices],
    before: Judgement,
    after: Judgement,
) -> Effect:
    """`held_back` has the tiles' labels, old answers and new ones; `exemplars` their classes and new answers."""
    (labels, old, new), (own, given), compared = held_back, exemplars, after.verdicts != "rejected"
    count, classes, warnings = max(int(compared.sum()), 1), [], []
    for label, name in enumerate(names):
        each = ClassEffect(
            name=name,
            labelled=int(np.sum(labels == label)),
            held_back_before=int(np.sum(old[labels == label] == label)),
            held_back_after=int(np.sum(new[labels == label] == label)),
            area_before=float(np.sum(before.labels[compared] == label) / count),
            area_after=float(np.sum(after.labels[compared] == label) / count),
            exemplars=int(np.sum(own == label)),
            exemplars_kept=int(np.sum(given[own == label] == label)),
        )
        classes.append(each)
        if each.held_back_after < each.held_back_before:
            right = f"{each.held_back_after} of your {each.labelled} tiles are right, and {each.held_back_before} were"
            warnings.append(f"{name} got worse: {right} before.")
        elif each.labelled >= ENOUGH_LABELS and each.held_back_after < each.labelled / 2:
            right = f"{each.held_back_after} of {each.labelled} are right when held back"
            warnings.append(f"There are too few labels of {name} for how much they differ: {right}. Label more.")
        if each.exemplars_kept < 0.9 * each.exemplars:
            taker = names[int(np.bincount(given[(own == label) & (given != label)]).argmax())]
            warnings.append(
                f"{name} got worse on the model's own tiles: stained like yours, {each.exemplars_kept} of "
                f"{each.exemplars} keep their class, and most others become {taker}. Check it on a slide that has it."
            )
        corrected = np.sum((old == label) & (labels != label))
        if corrected <= STRAY_LABELS and (each.area_before * 0.9 - each.area_after) * count > 2 + corrected:
            shrunk = f"from {each.area_before:.1%} to {each.area_after:.1%} of the area"
            warnings.append(f"{name} went {shrunk}, though only {corrected} of its tiles were corrected.")
        if corrected > MANY_LABELS and each.held_back_before < ENOUGH_LABELS:
            warnings.append(
                f"{corrected} tiles of {name} were corrected, and {each.held_back_before} confirmed. True {name} that "
                "is stained like them may lose its answer. Check it on a slide that has it."
            )
    if few := [f"{each.name} ({each.labelled})" for each in classes if 0 < each.labelled < ENOUGH_LABELS]:
        warnings.append(f"There are too few labels of {', '.join(few)}. Give each class {ENOUGH_LABELS} or more.")
    was, now = (float(np.sum(each.verdicts[compared] == "uncertain") / count) for each in (before, after))
    if now > was + 0.1:
        warnings.append(f"Uncertain tiles went from {was:.0%} to {now:.0%}. Label some of them.")
    return Effect(classes=classes, tiles=count, uncertain_before=was, uncertain_after=now, warnings=warnings)
