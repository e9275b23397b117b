"""One answer for each image, from the answers for its windows: as arrays, and as the fields of a `Result`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from histovote.arrays import Flags, Floats, Indices
from histovote.imaging.windows import Windows
from histovote.model.card import Card
from histovote.model.fusion import floored_log, softmax
from histovote.model.ood import REASONS, SENTENCES
from histovote.model.results import failed
from histovote.model.scores import Scores
from histovote.model.verdicts import MIN_SLIDE_TILES, Judgement, judge, plausible_sets, unlike_as_a_whole
from histovote.names import FUSION_RULES, FusionRule
from histovote.runtime.tables import take
from histovote.runtime.work import Finished, PreparedImage

APART = 0.75
"""Windows this share of a side apart show different tissue. Closer ones are views of one tile."""

UNIFORM = 0.9
"""A region is `mixed` unless one class has more than this share of its tissue."""

MIN_READ = 0.9
"""An image is `confident` only if this share of its tissue was not rejected."""

MIN_FOREIGN = 0.1
"""The least share of an image that can get all of it rejected, so that a speck on bare glass does not."""

SMALL_TISSUE = "It is glass with a piece of tissue that is too small to classify."

_MAY_BE_TISSUE = ("blur", "unfamiliar")


@dataclass(frozen=True, eq=False)
class ImageAnswers:
    """A table with one row an image."""

    probabilities: Floats
    """`[N,C]`, calibrated."""
    labels: Indices
    """The likeliest class, of mixed and rejected images too."""
    plausible: Flags | None
    verdicts: NDArray[np.str_]
    reasons: list[str | None]
    """A sentence, where an image is rejected, or is not `confident` for a reason that its probabilities don't show."""
    raw: Floats
    """`[N,M+R,C]`: each member's raw probabilities, and then each fusion rule's."""
    raw_labels: Indices
    abstained: Flags
    """`[N,M]`: whether the member abstained on every window."""
    composition: Floats
    """`[N,C]`: each class's share of a region's windows that were not rejected. NaN for a smaller image."""
    rejected_shares: NDArray[np.float64]
    """NaN for a smaller image."""


def judge_windows(card: Card, images: Sequence[Windows], scores: Scores, rule: FusionRule) -> Judgement:
    """Each window's answer. None is `confident` in an image that is unlike the model's, or whose scale looks wrong."""
    counts = np.array([len(image) for image in images])
    if counts.sum() != len(scores):
        raise ValueError(f"{len(scores)} scores don't match the images' windows")
    windows, starts, tissue = judge(scores, rule, card.trust), counts.cumsum() - counts, scores.tissue
    if scores.novelty is not None and counts.max() >= MIN_SLIDE_TILES:
        own = (scores[start : start + count] for start, count in zip(starts, counts, strict=True))
        unlike = np.repeat([unlike_as_a_whole(each, card.trust) for each in own], counts)
        windows = windows.doubting(unlike & tissue, "unlike")
    if scores.wrong_scale is not None and scores.wrong_scale.any():
        wrong, read = (np.add.reduceat(flags, starts, dtype=np.intp) for flags in (scores.wrong_scale & tissue, tissue))
        assumed = np.array([image.mpp_source == "assumed" for image in images])
        windows = windows.doubting(np.repeat(assumed & (wrong > 0) & (2 * wrong >= read), counts) & tissue, "scale")
    return windows


def answer_images(
    card: Card, images: Sequence[Windows], scores: Scores, rule: FusionRule, windows: Judgement | None = None
) -> ImageAnswers:
    """`scores` holds the images' windows, one image after another. `windows` is `judge_windows` of the same."""
    windows = windows or judge_windows(card, images, scores, rule)
    fused = [scores.fused(each) for each in FUSION_RULES]
    each_window = ImageAnswers(
        windows.probabilities,
        windows.labels,
        windows.plausible,
        windows.verdicts,
        [SENTENCES[code] for code in windows.reasons.tolist()],
        np.concatenate([scores.members, *(each.probabilities[:, None] for each in fused)], axis=1),
        np.column_stack([scores.members.argmax(2), *(each.logits.argmax(1) for each in fused)]),
        np.zeros(scores.members.shape[:2], np.bool_) if scores.abstained is None else scores.abstained,
        np.full_like(windows.probabilities, np.nan),
        np.full(len(scores), np.nan),
    )
    if len(scores) == len(images):
        return each_window
    counts = np.array([len(image) for image in images])
    starts = counts.cumsum() - counts
    answers = take(each_window, starts)
    glass_classes = np.array([name in card.glass_classes for name in card.classes])
    for row in np.flatnonzero(counts > 1).tolist():
        own = slice(starts[row], starts[row] + counts[row])
        image = _Image(take(each_window, own), windows.reasons[own], scores.blank[own], glass_classes)
        _pool(answers, row, image, images[row], card.trust is not None and card.trust.geometric_mean)
        if answers.verdicts[row] != "rejected":
            sets = plausible_sets(
                answers.probabilities[[row]], answers.labels[[row]], scores.cascaded[own][:1], rule, card.trust
            )
            _decide(answers, row, image, None if sets is None else sets[0], _is_region(images[row]))
    return answers


class _Image:
    """One image's windows, sorted into glass, tissue that was read, and tissue that was not."""

    def __init__(self, windows: ImageAnswers, codes: NDArray[np.str_], blank: Flags, glass_classes: Flags) -> None:
        self.windows, self.codes = windows, codes
        self.rejected: Flags = windows.verdicts == "rejected"
        self.confident: Flags = windows.verdicts == "confident"
        called_glass = glass_classes[windows.labels]
        # The inside of a fat cell is blank too. Only a model with a class for glass can tell the two apart.
        glass = np.where(self.confident & glass_classes.any(), called_glass, blank)
        self.unread: Flags = self.rejected & ~blank
        self.tissue: Flags = ~self.rejected & ~glass & ~called_glass
        self.marked: Flags = ~blank
        may_be_glass = called_glass if windows.plausible is None else windows.plausible[:, glass_classes].any(1)
        self.clear_tissue: Flags = self.tissue & ~may_be_glass
        """Without the windows that may be glass. Those at a section's edge are often taken for fat."""

    @property
    def rejection(self) -> str | None:
        """The commonest reason, if the image as a whole is rejected. Glass would outvote the text on a page."""
        unread = self.unread.sum()
        mostly = unread > self.marked.sum() / 2 and unread >= MIN_FOREIGN * len(self.codes)
        no_tissue_read = not self.tissue.any() and np.isin(self.codes[self.unread], _MAY_BE_TISSUE).any()
        if not (self.rejected.all() or mostly or no_tissue_read):
            return None
        codes = self.codes[self.unread if unread else self.rejected].tolist()
        return REASONS[max(REASONS, key=codes.count)]


def _pool(answers: ImageAnswers, row: int, image: _Image, layout: Windows, geometric: bool) -> None:
    """Average the windows of tissue: or those of glass where there is none, or all where the image is rejected."""
    windows, rejection, read, is_region = image.windows, image.rejection, ~image.rejected, _is_region(layout)
    if is_region and not rejection and not image.tissue.any() and _has_stained_patch(layout):
        rejection = SMALL_TISSUE
    pooled = np.ones_like(read) if rejection else next(filter(np.any, (image.clear_tissue, image.tissue, read)))
    each = windows.probabilities[pooled]
    votes = np.bincount(windows.labels[pooled], minlength=each.shape[1])
    # Where windows disagree, a geometric mean could favour a class that none of them chose.
    geometric = geometric and not is_region and np.count_nonzero(votes) == 1
    probabilities = answers.probabilities[row] = softmax(floored_log(each).mean(0)) if geometric else each.mean(0)
    answers.labels[row] = _likeliest(votes if is_region else votes > 0, probabilities)
    # Dividing by the sum averages a member over just the windows that it ran on.
    sums = windows.raw[pooled].sum(0)
    answers.raw[row] = sums / np.maximum(sums.sum(1, keepdims=True), 1e-6)
    answers.raw_labels[row] = _likeliest(answers.raw[row], probabilities)
    answers.abstained[row] = windows.abstained[pooled].all(0)
    answers.verdicts[row], answers.reasons[row] = "rejected" if rejection else "uncertain", rejection
    if is_region:
        answers.rejected_shares[row] = image.rejected.mean()
        if not rejection:
            answers.composition[row] = np.bincount(windows.labels[read], minlength=len(votes)) / read.sum()


def _decide(answers: ImageAnswers, row: int, image: _Image, plausible: Flags | None, is_region: bool) -> None:
    """The verdict of an image that is not rejected. A mean hides a small focus, so each window has a say too."""
    windows, label = image.windows, answers.labels[row]
    other = image.tissue & (windows.labels != label)
    if plausible is not None and windows.plausible is not None and answers.plausible is not None:
        many = is_region and _is_varied(image.tissue, other)
        plausible[windows.labels[other & (many | ~windows.plausible[:, label])]] = True
        answers.plausible[row] = plausible
    read, unread = image.tissue.sum(), image.unread.sum()
    if (image.codes == "scale").any():
        answers.reasons[row] = SENTENCES["scale"]
    elif 2 * (image.codes == "unlike").sum() >= max(read, 1):
        answers.reasons[row] = SENTENCES["unlike"]
    elif read < MIN_READ * (read + unread) - 1e-9:
        share = f"{unread / (read + unread):.0%} of its tissue" if read else "A mark on the glass"
        answers.reasons[row] = f"{share} could not be read."
    if is_region and ((other & image.confident).any() or _is_varied(image.clear_tissue, other)):
        answers.verdicts[row] = "mixed"
    elif plausible is not None and plausible.sum() == 1 and not answers.reasons[row]:
        answers.verdicts[row] = "confident"


def _is_varied(tissue: Flags, other: Flags) -> bool:
    return bool(tissue.any() and (~other[tissue]).mean() <= UNIFORM + 1e-9)


def _has_stained_patch(windows: Windows) -> bool:
    """Whether some square, a third of a window wide, is mostly pinker than the rest. A model may call that glass."""
    step = max(1, windows.field[0] // 33)
    red, green, blue = np.moveaxis(windows.pixels[::step, ::step].astype(np.int16), 2, 0)
    pinkness = np.minimum(red, blue) - green
    stained = Image.fromarray(pinkness >= np.median(pinkness) + 20).convert("L")
    return bool(np.asarray(stained.filter(ImageFilter.BoxBlur(5))).max() >= 0.75 * 255)


def _is_region(windows: Windows) -> bool:
    height, width = windows.field
    return bool(np.ptp(windows.tops) >= APART * height or np.ptp(windows.lefts) >= APART * width)


def _likeliest(shares: NDArray[np.generic], probabilities: Floats) -> Indices:
    """The class with the largest share. A tie goes to the higher probability."""
    labels: Indices = np.where(shares == shares.max(-1, keepdims=True), probabilities, -1).argmax(-1)
    return labels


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
