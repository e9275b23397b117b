"""One answer for each image, from the answers for its windows: as arrays, and as the fields of a `Result`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, compress, pairwise, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from histovote.arrays import Flags, Floats, Indices
from histovote.imaging.windows import Windows
from histovote.model.card import Card
from histovote.model.fusion import floored_log, softmax
from histovote.model.legacy import voters
from histovote.model.ood import REASONS, SENTENCES
from histovote.model.results import POSITION, failed
from histovote.model.scores import Scores
from histovote.model.verdicts import MIN_SLIDE_TILES, judge, plausible_sets, unlike_as_a_whole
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

_MAY_BE_TISSUE = {REASONS["blur"], REASONS["unfamiliar"]}


@dataclass(frozen=True, eq=False)
class ImageAnswers:
    """A table with one row an image, or one row a window."""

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
    voters: Flags
    """`[N,M]`: whether the member had a vote in any window."""
    composition: list[Floats | None]
    """For a region that is not rejected: each class's share of the windows that were not."""
    rejected_shares: list[float | None]
    """For a region."""


def _answer_windows(card: Card, images: Sequence[Windows], scores: Scores, rule: FusionRule) -> ImageAnswers:
    """None is `confident` in an image that is unlike the model's, or whose scale looks wrong."""
    counts = np.array([len(image) for image in images])
    if counts.sum() != len(scores):
        raise ValueError(f"{len(scores)} scores don't match the images' windows")
    judged, tissue = judge(scores, rule, card.trust), scores.tissue
    if scores.novelty is not None and counts.max() >= MIN_SLIDE_TILES:
        unlike = np.repeat([unlike_as_a_whole(scores[own], card.trust) for own in _rows_of(images)], counts)
        judged = judged.doubting(unlike & tissue, "unlike")
    if scores.wrong_scale is not None and scores.wrong_scale.any():
        starts = counts.cumsum() - counts
        wrong, read = (np.add.reduceat(flags, starts, dtype=np.intp) for flags in (scores.wrong_scale & tissue, tissue))
        assumed = np.array([image.mpp_source == "assumed" for image in images])
        judged = judged.doubting(np.repeat(assumed & (wrong > 0) & (2 * wrong >= read), counts) & tissue, "scale")
    fused = [scores.fused(each) for each in FUSION_RULES]
    return ImageAnswers(
        judged.probabilities,
        judged.labels,
        judged.plausible,
        judged.verdicts,
        [SENTENCES[code] for code in judged.reasons.tolist()],
        np.concatenate([scores.members, *(each.probabilities[:, None] for each in fused)], axis=1),
        np.concatenate([scores.members, *(each.logits[:, None] for each in fused)], axis=1).argmax(2),
        voters(card, scores.members),
        [None] * len(scores),
        [None] * len(scores),
    )


def answer_images(
    card: Card, images: Sequence[Windows], scores: Scores, rule: FusionRule, windows: ImageAnswers | None = None
) -> ImageAnswers:
    """`scores` holds the images' windows, one image after another, and `windows` their answers, if those are known."""
    windows = windows or _answer_windows(card, images, scores, rule)
    if len(scores) == len(images):
        return windows
    spans = _rows_of(images)
    answers = take(windows, np.array([own.start for own in spans]))
    for row, (layout, own) in enumerate(zip(images, spans, strict=True)):
        if len(layout) > 1:
            image = _Image(card, layout, take(windows, own), scores.blank[own])
            image.pool(answers, row)
            if answers.verdicts[row] != "rejected":
                sets = plausible_sets(
                    answers.probabilities[[row]], answers.labels[[row]], scores.cascaded[own][:1], rule, card.trust
                )
                image.decide(answers, row, None if sets is None else sets[0])
    return answers


def _rows_of(images: Sequence[Windows]) -> list[slice]:
    return [slice(*bounds) for bounds in pairwise(accumulate(map(len, images), initial=0))]


class _Image:
    """One image's windows, sorted into glass, tissue that was read, and tissue that was not."""

    def __init__(self, card: Card, layout: Windows, windows: ImageAnswers, blank: Flags) -> None:
        self.card, self.layout, self.windows, self.blank = card, layout, windows, blank
        self.is_region = bool(
            np.ptp(layout.tops) >= APART * layout.field[0] or np.ptp(layout.lefts) >= APART * layout.field[1]
        )
        self.rejected: Flags = windows.verdicts == "rejected"
        self.confident: Flags = windows.verdicts == "confident"
        glass_classes = np.array([name in card.glass_classes for name in card.classes])
        called_glass = glass_classes[windows.labels]
        # The inside of a fat cell is blank too. Only a model with a class for glass can tell the two apart.
        glass = np.where(self.confident & glass_classes.any(), called_glass, blank)
        self.unread: Flags = self.rejected & ~blank
        self.tissue: Flags = ~self.rejected & ~glass & ~called_glass
        may_be_glass = called_glass if windows.plausible is None else windows.plausible[:, glass_classes].any(1)
        self.clear_tissue: Flags = self.tissue & ~may_be_glass
        """Without the windows that may be glass. Those at a section's edge are often taken for fat."""

    def rejection(self) -> str | None:
        """The commonest reason, if the image as a whole is rejected. Glass would outvote the text on a page."""
        unread, no_tissue = self.unread.sum(), not self.tissue.any()
        reasons = list(compress(self.windows.reasons, self.unread if unread else self.rejected))
        mostly = unread > (~self.blank).sum() / 2 and unread >= MIN_FOREIGN * len(self.blank)
        if self.rejected.all() or mostly or (no_tissue and _MAY_BE_TISSUE.intersection(reasons)):
            return max(REASONS.values(), key=reasons.count)
        return SMALL_TISSUE if self.is_region and no_tissue and _has_stained_patch(self.layout) else None

    def pool(self, answers: ImageAnswers, row: int) -> None:
        """Average the windows of tissue: or those of glass where there is none, or all where the image is rejected."""
        windows, rejection, read, trust = self.windows, self.rejection(), ~self.rejected, self.card.trust
        pooled = np.ones_like(read) if rejection else next(filter(np.any, (self.clear_tissue, self.tissue, read)))
        each = windows.probabilities[pooled]
        votes = np.bincount(windows.labels[pooled], minlength=each.shape[1])
        # Where windows disagree, a geometric mean could favour a class that none of them chose.
        geometric = trust and trust.geometric_mean and not self.is_region and np.count_nonzero(votes) == 1
        probabilities = answers.probabilities[row] = softmax(floored_log(each).mean(0)) if geometric else each.mean(0)
        answers.labels[row] = _likeliest(votes if self.is_region else votes > 0, probabilities)
        # Dividing by the sum averages a member over just the windows that it ran on.
        sums = windows.raw[pooled].sum(0)
        answers.raw[row] = sums / np.maximum(sums.sum(1, keepdims=True), 1e-6)
        answers.raw_labels[row] = _likeliest(answers.raw[row], probabilities)
        answers.voters[row] = windows.voters[pooled].any(0)
        answers.verdicts[row], answers.reasons[row] = "rejected" if rejection else "uncertain", rejection
        if self.is_region:
            answers.rejected_shares[row] = round(float(self.rejected.mean()), DIGITS)
            if not rejection:
                counts = np.bincount(windows.labels[read], minlength=len(votes))
                answers.composition[row] = (counts / read.sum()).astype(np.float32)

    def decide(self, answers: ImageAnswers, row: int, plausible: Flags | None) -> None:
        """The verdict of an image that is not rejected. A mean hides a small focus, so each window has a say too."""
        windows, label = self.windows, answers.labels[row]
        other = self.tissue & (windows.labels != label)
        if plausible is not None and windows.plausible is not None and answers.plausible is not None:
            many = self.is_region and _is_varied(self.tissue, other)
            plausible[windows.labels[other & (many | ~windows.plausible[:, label])]] = True
            answers.plausible[row] = plausible
        read, unread = self.tissue.sum(), self.unread.sum()
        if SENTENCES["scale"] in windows.reasons:
            answers.reasons[row] = SENTENCES["scale"]
        elif 2 * windows.reasons.count(SENTENCES["unlike"]) >= max(read, 1):
            answers.reasons[row] = SENTENCES["unlike"]
        elif read < MIN_READ * (read + unread) - 1e-9:
            share = f"{unread / (read + unread):.0%} of its tissue" if read else "A mark on the glass"
            answers.reasons[row] = f"{share} could not be read."
        if self.is_region and ((other & self.confident).any() or _is_varied(self.clear_tissue, other)):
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


def _likeliest(shares: NDArray[np.generic], probabilities: Floats) -> Indices:
    """The class with the largest share. A tie goes to the higher probability."""
    labels: Indices = np.where(shares == shares.max(-1, keepdims=True), probabilities, -1).argmax(-1)
    return labels


DIGITS = 6
"""Significant digits in a result's probabilities: all that float32 holds, in half the text of a double."""

ResultDict = dict[str, Any]
"""Every field of a `Result`, in its order."""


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
        windows = _answer_windows(card, layouts, scores, self.rule)
        answers = answer_images(card, layouts, scores, self.rule, windows)
        # Arrays become lists once for the whole batch, since reading NumPy scalars one by one is far slower.
        raw, raw_labels, voted = _by_class(classes, answers.raw), answers.raw_labels.tolist(), answers.voters.tolist()
        results = []
        for row, (image, own, verdict) in enumerate(
            zip(images, _rows_of(layouts), _verdicts(classes, answers), strict=True)
        ):
            layout, shares = image.windows, answers.composition[row]
            votes = [{"label": classes[choice], "probabilities": next(raw)} for choice in raw_labels[row]]
            members = {}
            for member, vote, has_vote in zip(card.members, votes, voted[row], strict=False):
                if vote["probabilities"][vote["label"]]:
                    members[member.name], vote["abstained"] = vote, not has_vote
            results.append(
                {
                    "index": image.number,
                    "source": image.name,
                    "status": "ok",
                    **verdict,
                    "members": members,
                    "fused": dict(zip(FUSION_RULES, votes[len(card.members) :], strict=True)),
                    "scale": {"mpp": layout.mpp, "source": layout.mpp_source, "windows": len(layout)},
                    "composition": None if shares is None else next(_by_class(classes, shares)),
                    "rejected_share": answers.rejected_shares[row],
                    "grid": _grid(classes, layout, take(windows, own)) if self.grid else None,
                    "reason": answers.reasons[row],
                    "error": None,
                }
            )
        return results


def with_failures(outcome: Finished[list[ResultDict]]) -> list[ResultDict]:
    """A result for every image of a submission, in order."""
    if not outcome.errors:
        return outcome.rows or []
    failures = [failed(number, *failure).model_dump() for number, failure in outcome.errors.items()]
    return sorted([*(outcome.rows or []), *failures], key=lambda result: result["index"])


def _verdicts(classes: list[str], answers: ImageAnswers) -> Iterator[dict[str, Any]]:
    """The fields that a `Result` and a `Window` share. The label is the first of the plausible classes."""
    sets = repeat(None) if answers.plausible is None else answers.plausible.tolist()
    rows = _by_class(classes, answers.probabilities)
    for verdict, label, flags, row in zip(answers.verdicts.tolist(), answers.labels.tolist(), sets, rows, strict=False):
        several = compress(classes, flags) if flags and sum(flags) > 1 else ()
        others = [name for name in several if name != classes[label]]
        yield {
            "verdict": verdict,
            "label": None if verdict in ("mixed", "rejected") else classes[label],
            "probabilities": row,
            "plausible": flags and [classes[label], *sorted(others, key=row.__getitem__, reverse=True)],
        }


def _grid(classes: list[str], layout: Windows, answers: ImageAnswers) -> dict[str, Any]:
    windows = zip(layout.boxes.tolist(), _verdicts(classes, answers), answers.reasons, strict=True)
    cells = [dict(zip(POSITION, box, strict=True), **verdict, reason=reason) for box, verdict, reason in windows]
    return {"rows": layout.rows, "cols": layout.cols, "windows": cells}


def _by_class(classes: list[str], probabilities: Floats) -> Iterator[dict[str, float]]:
    """Each row of `[...,C]`, rounded."""
    values = probabilities.astype(np.float64).reshape(-1, len(classes))
    # Powers of ten are exact up to 1e22, and only then does the division give the short decimal.
    scale = 10.0 ** (DIGITS - 1 - np.floor(np.log10(np.maximum(values, 1e-16))))
    return map(dict, map(zip, repeat(classes), (np.rint(values * scale) / scale).tolist()))
