"""From the scores of images' windows to their results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from histovote.arrays import Floats, Indices
from histovote.imaging.windows import Windows
from histovote.model.card import Card
from histovote.model.fusion import fuse, fused_labels, has_opinion
from histovote.model.ood.reasons import REASONS
from histovote.model.regions import Pooled, pool_windows
from histovote.model.results import Result
from histovote.model.scores import Scores
from histovote.model.verdicts import Judgement, judge
from histovote.names import FUSION_RULES, FusionRule

DIGITS = 6
"""Significant digits in a result's probabilities: all that float32 holds, in half the text of a double."""


class Prepared(NamedTuple):
    """One image of a request, ready to be scored."""

    number: int
    source: str | None
    windows: Windows


@dataclass(frozen=True, eq=False)
class _Raw:
    """Each member's raw answer and then each rule's: `[N,M+R,C]` probabilities and `[N,M+R]` labels."""

    probabilities: Floats
    labels: Indices


def describe(card: Card, images: Sequence[Prepared], scores: Scores, rule: FusionRule, grid: bool) -> list[Result]:
    """A result for each image. `scores` holds their windows, one image after another."""
    if sum(len(image.windows) for image in images) != len(scores):
        raise ValueError(f"{len(scores)} scores don't match the images' windows")
    tiles = judge(scores, rule, card.trust)
    raw = _raw_answers(scores.members)
    if len(scores) == len(images):
        pooled = Pooled(tiles, raw.probabilities, raw.labels, has_opinion(scores.members), [None] * len(images))
    else:
        windows = [image.windows for image in images]
        pooled = pool_windows(windows, scores, tiles, raw.probabilities, raw.labels, rule, card.trust)

    answers = _answers(card, pooled)
    start = 0
    for answer, (number, source, windows_of_one) in zip(answers, images, strict=True):
        count = len(windows_of_one)
        answer["index"] = number
        answer["source"] = source
        answer["scale"] = {"mpp": windows_of_one.mpp, "source": windows_of_one.mpp_source, "windows": count}
        if grid:
            answer["grid"] = _grid(card.classes, windows_of_one, tiles, slice(start, start + count))
        start += count
    return [Result.model_validate(answer) for answer in answers]


def _raw_answers(members: Floats) -> _Raw:
    probabilities = np.concatenate([members, *(fuse(members, rule)[:, None] for rule in FUSION_RULES)], axis=1)
    labels = probabilities.argmax(2)
    labels[:, members.shape[1] + FUSION_RULES.index("majority")] = fused_labels(members, "majority")
    return _Raw(probabilities, labels)


def _answers(card: Card, pooled: Pooled) -> list[dict[str, Any]]:
    """Arrays become lists once for the whole batch, since reading NumPy scalars one by one is far slower."""
    classes, judged = card.classes, pooled.judgement
    names = [member.name for member in card.members]
    rows = _rounded(np.concatenate([judged.probabilities[:, None], pooled.raw], axis=1))
    sets = [None] * len(rows) if judged.plausible is None else judged.plausible.tolist()
    columns = (judged.labels, pooled.raw_labels, judged.verdicts, judged.reasons, pooled.opinions)
    answers = []
    for (top, *raw), plausible, region, label, raw_labels, verdict, reason, opinions in zip(
        rows, sets, pooled.regions, *(column.tolist() for column in columns), strict=True
    ):
        votes = [
            {"label": classes[choice], "probabilities": dict(zip(classes, row, strict=True))} if row[choice] else None
            for row, choice in zip(raw, raw_labels, strict=True)
        ]
        if region and region.mixed and verdict != "rejected":
            verdict = "mixed"
        answer: dict[str, Any] = {
            "status": "ok",
            "verdict": verdict,
            "label": None if verdict in ("mixed", "rejected") else classes[label],
            "probabilities": dict(zip(classes, top, strict=True)),
            "members": {
                name: vote | {"abstained": not speaks}
                for name, vote, speaks in zip(names, votes, opinions, strict=False)
                if vote
            },
            "fused": dict(zip(FUSION_RULES, votes[len(names) :], strict=True)),
            "reason": REASONS[reason] or None,
        }
        if plausible:
            others = [number for number, kept in enumerate(plausible) if kept and number != label]
            others.sort(key=top.__getitem__, reverse=True)
            answer["plausible"] = [classes[number] for number in (label, *others)]
        if region:
            answer["rejected_share"] = round(region.rejected_share, DIGITS)
            if verdict != "rejected":
                answer["composition"] = dict(zip(classes, _rounded(region.composition), strict=True))
        answers.append(answer)
    return answers


def _grid(classes: Sequence[str], windows: Windows, tiles: Judgement, rows: slice) -> dict[str, Any]:
    columns = windows.boxes.tolist(), tiles.verdicts[rows].tolist(), tiles.labels[rows].tolist()
    cells = [
        {
            "x": x,
            "y": y,
            "width": width,
            "height": height,
            "verdict": verdict,
            "label": None if verdict == "rejected" else classes[label],
            "probabilities": dict(zip(classes, row, strict=True)),
        }
        for (x, y, width, height), verdict, label, row in zip(
            *columns, _rounded(tiles.probabilities[rows]), strict=True
        )
    ]
    return {"rows": windows.rows, "cols": windows.cols, "windows": cells}


def _rounded(probabilities: Floats) -> list[Any]:
    values = probabilities.astype(np.float64)
    # Powers of ten are exact up to 1e22, and only then does the division give the short decimal.
    scale = 10.0 ** (DIGITS - 1 - np.floor(np.log10(np.maximum(values, 1e-16))))
    rounded: list[Any] = (np.rint(values * scale) / scale).tolist()
    return rounded
