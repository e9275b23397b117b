"""From arrays of answers to the fields of `Result`, which HTTP writes as JSON with no further object."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress, repeat
from typing import Any

import numpy as np

from histovote.arrays import Floats
from histovote.imaging.windows import Windows
from histovote.model.card import Card
from histovote.model.ood.reasons import SENTENCES
from histovote.model.regions import answer_images, judge_windows
from histovote.model.results import failed
from histovote.model.scores import Scores
from histovote.model.verdicts import Judgement
from histovote.names import FUSION_RULES, FusionRule
from histovote.runtime.work import Finished, PreparedImage

DIGITS = 6
"""Significant digits in a result's probabilities: all that float32 holds, in half the text of a double."""

ResultDict = dict[str, Any]
"""Every field of a `Result`, in its order."""

ByClass = dict[str, float]


@dataclass(frozen=True)
class ResultBuilder:
    """The pipeline's last step for `predict`. Requests whose builders are equal share a call."""

    digest: str
    rule: FusionRule
    grid: bool
    card: Card = field(compare=False)

    def __call__(self, images: Sequence[PreparedImage], scores: Scores) -> list[ResultDict]:
        """`scores` holds the images' windows, one image after another."""
        card, classes, layouts = self.card, self.card.classes, [image.windows for image in images]
        windows = judge_windows(card, layouts, scores, self.rule)
        answers = answer_images(card, layouts, scores, self.rule, windows)
        # Arrays become lists once for the whole batch, since reading NumPy scalars one by one is far slower.
        rows = _by_class(classes, np.concatenate([answers.probabilities[:, None], answers.raw], axis=1))
        sets = [None] * len(images) if answers.plausible is None else answers.plausible.tolist()
        columns = answers.labels, answers.raw_labels, answers.verdicts, answers.abstained, answers.rejected_shares
        names, results, start = [member.name for member in card.members], [], 0
        for row, (image, plausible, label, raw_labels, verdict, abstained, rejected) in enumerate(
            zip(images, sets, *(column.tolist() for column in columns), strict=True)
        ):
            layout, count, is_region = image.windows, len(image.windows), not math.isnan(rejected)
            top = next(rows)
            votes = [{"label": classes[choice], "probabilities": next(rows)} for choice in raw_labels]
            members = {}
            for name, vote, silent in zip(names, votes, abstained, strict=False):
                if vote["probabilities"][vote["label"]]:
                    members[name], vote["abstained"] = vote, silent
            results.append(
                {
                    "index": image.number,
                    "source": image.name,
                    "status": "ok",
                    "verdict": verdict,
                    "label": None if verdict in ("mixed", "rejected") else classes[label],
                    "probabilities": top,
                    "plausible": plausible and _likeliest_first(classes, plausible, label, top),
                    "members": members,
                    "fused": dict(zip(FUSION_RULES, votes[len(names) :], strict=False)),
                    "scale": {"mpp": layout.mpp and float(layout.mpp), "source": layout.mpp_source, "windows": count},
                    "composition": next(_by_class(classes, answers.composition[row]))
                    if is_region and verdict != "rejected"
                    else None,
                    "rejected_share": round(rejected, DIGITS) if is_region else None,
                    "grid": _grid(classes, layout, windows, slice(start, start + count)) if self.grid else None,
                    "reason": answers.reasons[row],
                    "error": None,
                }
            )
            start += count
        return results


def with_failures(outcome: Finished[list[ResultDict]]) -> list[ResultDict]:
    """A result for every image of a submission, in order."""
    if not outcome.errors:
        return outcome.rows or []
    failures = [failed(number, *failure).model_dump() for number, failure in outcome.errors.items()]
    return sorted([*(outcome.rows or []), *failures], key=lambda result: result["index"])


def _likeliest_first(classes: list[str], plausible: list[bool], label: int, probabilities: ByClass) -> list[str]:
    if plausible.count(True) == 1:
        return [classes[label]]
    others = [name for name in compress(classes, plausible) if name != classes[label]]
    return [classes[label], *sorted(others, key=probabilities.__getitem__, reverse=True)]


def _grid(classes: list[str], windows: Windows, tiles: Judgement, rows: slice) -> dict[str, Any]:
    columns = (
        column.tolist() for column in (windows.boxes, tiles.verdicts[rows], tiles.labels[rows], tiles.reasons[rows])
    )
    sets = [None] * len(windows) if tiles.plausible is None else tiles.plausible[rows].tolist()
    cells = [
        {
            "x": x,
            "y": y,
            "width": width,
            "height": height,
            "verdict": verdict,
            "label": None if verdict == "rejected" else classes[label],
            "probabilities": row,
            "plausible": plausible and _likeliest_first(classes, plausible, label, row),
            "reason": SENTENCES[reason],
        }
        for (x, y, width, height), verdict, label, reason, plausible, row in zip(
            *columns, sets, _by_class(classes, tiles.probabilities[rows]), strict=True
        )
    ]
    return {"rows": windows.rows, "cols": windows.cols, "windows": cells}


def _by_class(classes: list[str], probabilities: Floats) -> Iterator[ByClass]:
    """Each row of `[...,C]`, rounded."""
    values = probabilities.astype(np.float64).reshape(-1, len(classes))
    # Powers of ten are exact up to 1e22, and only then does the division give the short decimal.
    scale = 10.0 ** (DIGITS - 1 - np.floor(np.log10(np.maximum(values, 1e-16))))
    return map(dict, map(zip, repeat(classes), (np.rint(values * scale) / scale).tolist()))
