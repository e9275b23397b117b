"""Fitting a correction's head, whose classes are the user's labels and "unchanged". See `model/corrections.py`.

It measures a tile's likeness to the labelled ones, and learns "unchanged" from the model's exemplars. Each exemplar
counts twice: as it is, and with the colour of the nearest labelled tile, as it would look in this lab. So do the
slides' other tiles, of classes in which few tiles or none were corrected: a stray stroke must not move a class.

How far it reaches depends on the labels. Tiles that only overrule an answer don't show where that answer is still
right, so the correction stays close to them, the closer the fewer they are, and spares tiles with other answers. Where
other labels confirm that answer, they draw the boundary themselves: the correction reaches further, and that class's
recoloured exemplars give way. It always fades as the stain's colour departs from that of the labelled tiles.

Many labels that overrule one answer together cover more than that class's exemplars can hold, such as carcinoma beside
an adenoma. So those exemplars are moved part of the way to the labels. With no slide, nothing shows how alike the rest
of a stray label's tissue is, so that label reaches little beyond its own tile.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from histovote.arrays import Floats, Indices, evenly
from histovote.data.tile_store import DiskArray, in_batches
from histovote.heads.adaptation.effect import ENOUGH_LABELS, MANY_LABELS, STRAY_LABELS
from histovote.heads.adaptation.exemplars import Exemplars, choose_exemplars
from histovote.heads.folds import Folds
from histovote.heads.head import Head, Kernel, Scaler, fit_logistic, squared_distances, whitening
from histovote.model.image_stats import ImageStats
from histovote.model.members import COLOUR_WIDTH, COLOURS_KEY, Encoded, head_input
from histovote.model.model import Model
from histovote.model.scores import Scores
from histovote.runtime.tables import join, take

_NEAR, _FAR = np.array([2.5, 2, 4]), np.array([0.5, 0.1, 2])
"""At the two ends of the reach: the kernel's weights on features and on the answer, and a factor on the logits."""
_ON_COLOUR = 20
_EXEMPLAR_WEIGHT = 12
"""A class's exemplars together count as this many labelled tiles."""
_UNTOUCHED_WEIGHT = 0.25
_UNCHANGED = 4
"""The logit of "unchanged" far from all labelled tiles."""
_PENALTY = 0.003
_TOWARDS = 0.65
"""How far exemplars move, once twice `MANY_LABELS` overrule their class and none confirms it."""
_STRAY_NARROWNESS = 10
_LABELLED_CENTRES, _EXEMPLAR_CENTRES = 600, 200
_EXEMPLAR_FOLDS = 4


@dataclass(frozen=True, eq=False)
class Tiles:
    """What the model that is being corrected makes of some tiles."""

    inputs: DiskArray
    """Each one's `head_input`."""
    widths: list[int]
    """Of each member's features."""
    members: Floats
    """`[N,M,C]` probabilities."""
    answers: Indices
    stats: ImageStats

    @classmethod
    def store(cls, model: Model, batches: Iterable[Encoded], folder: Path) -> "Tiles":
        rest, widths = [], list[int]()

        def inputs(encoded: Encoded) -> Floats:
            outputs, stats = model.outputs_of(encoded)
            members = np.stack([each["probabilities"] for each in outputs], axis=1)
            rest.append((members, model.judge(Scores.of(members)).labels, stats))
            widths[:] = [each["features"].shape[1] for each in outputs]
            return head_input([each["features"] for each in outputs], members.mean(1), encoded[COLOURS_KEY])

        return cls(DiskArray.write(folder, map(inputs, batches)), widths, *join(rest))

    def __getitem__(self, rows: slice | Indices) -> "Tiles":
        return Tiles(
            self.inputs.view(rows), self.widths, self.members[rows], self.answers[rows], take(self.stats, rows)
        )

    def features(self) -> dict[int, Floats]:
        return dict(enumerate(np.split(self.inputs[:], np.cumsum(self.widths), axis=1)[:-1]))

    def as_exemplars(self, labels: Indices) -> Exemplars:
        return Exemplars(labels, self.features(), self.inputs[:][:, -COLOUR_WIDTH:])


def fit_correction(
    tiles: Tiles, labels: Indices, folds: Folds, exemplars: Exemplars, untouched: Tiles, scratch: Path
) -> tuple[Head, Indices]:
    """The head, with a fit for each fold; and the class that it gives each recoloured exemplar that is held back.

    `tiles` holds each labelled tile's views, one after another.
    """
    inputs, views, known = tiles.inputs, len(tiles.inputs) // len(labels), tiles.members.shape[2]
    answers = tiles.answers[::views]
    confirmed = np.minimum(np.bincount(labels[labels == answers], minlength=known) / ENOUGH_LABELS, 1)
    corrected = np.bincount(answers[labels != answers], minlength=known)
    reach = confirmed[answers[labels != answers]].mean() if (labels != answers).any() else 0
    taught, targets = np.unique(labels, return_inverse=True)
    scarcity = np.sqrt(max(ENOUGH_LABELS * len(taught) / len(labels), 1))
    on_features, on_answer, sharpness = (_NEAR * [scarcity, 1, scarcity]) ** (1 - reach) * _FAR**reach

    sampled = evenly(len(inputs), _LABELLED_CENTRES)
    sample = inputs[sampled]
    answered = np.eye(known, dtype=np.float32)[exemplars.labels]
    kept = head_input(list(exemplars.features.values()), answered, exemplars.colours)
    varied = kept if len(set(exemplars.labels)) > 1 else None
    scaler = _scaler(sample, varied, tiles.widths, on_features, on_answer)
    nearest = squared_distances(*(scaler(rows)[:, :-COLOUR_WIDTH] for rows in (kept, sample))).argmin(1)
    recoloured = np.hstack([kept[:, :-COLOUR_WIDTH], sample[nearest, -COLOUR_WIDTH:]])
    kept = np.vstack([recoloured, np.where(np.isnan(kept), recoloured, kept)])

    def likeness(rows: Floats) -> Floats:
        return np.exp(-squared_distances(scaler(rows), scaler(sample)))

    narrowing = max(_NEAR[0] / on_features, 1)
    alike = likeness(kept) ** narrowing
    towards = _TOWARDS * (1 - confirmed) * np.clip(corrected / MANY_LABELS - 1, 0, 1)
    width = sum(tiles.widths)
    kept[: len(recoloured), :width] += towards[exemplars.labels, None] * (sample[nearest] - recoloured)[:, :width]
    others, of_others = _spared(untouched, labels, corrected)
    # Glass, say, is all alike, and a labelled tile of it must still take its label.
    of_others *= likeness(others).max(1) ** narrowing < 0.8
    kept = np.vstack([kept, others])

    closest = np.argsort(-likeness(kept).sum(1))[:_EXEMPLAR_CENTRES]
    centres = scaler(np.vstack([sample, kept[closest]])).clip(-10, 10).astype(np.float16).astype(np.float32)
    stray = (labels != answers) & (corrected[answers] <= STRAY_LABELS) & (len(untouched.answers) == 0)
    narrowness = np.where(np.pad(stray[sampled // views], (0, len(closest))), _STRAY_NARROWNESS ** (1 - reach), 1)
    kernel = Kernel(centres, narrowness.astype(np.float32))

    # The fits: one without each fold of the labels, one without each fold of the exemplars, and one on everything.
    of_exemplar = folds.count + np.arange(len(recoloured)) % _EXEMPLAR_FOLDS
    used = np.tile(of_exemplar, 2)[:, None] != np.arange(folds.count + _EXEMPLAR_FOLDS + 1)
    each = np.tile(_EXEMPLAR_WEIGHT / np.bincount(exemplars.labels)[exemplars.labels].clip(_EXEMPLAR_WEIGHT), 2)
    each *= np.concatenate([1 - confirmed[exemplars.labels], np.where(np.isnan(exemplars.colours[:, 0]), 0.1, 1)])
    own = np.pad(folds.training_weights(labels), ((0, 0), (0, _EXEMPLAR_FOLDS)), "edge").repeat(views, axis=0) / views
    # Where an exemplar can't be told from a labelled tile, as when a class is renamed, the label prevails.
    unlike = np.stack([1 - (alike * fitted).max(1) for fitted in own[sampled].T > 0], axis=1)
    weights = np.vstack(
        [own, used * each[:, None] * unlike**2, np.outer(of_others, np.ones(own.shape[1]))], dtype=np.float32
    )

    targets = np.pad(targets.repeat(views), (0, len(kept)), constant_values=len(taught))
    prior = np.pad(np.array([_UNCHANGED], np.float32), (len(taught), 0))
    basis = whitening(np.minimum(kernel(centres), kernel(centres).T))  # The narrower of each pair's two.
    rows = (kernel(scaler(batch)) @ basis for batch in chain(in_batches(inputs), [kept]))
    coefficients = np.tensordot(basis, fit_logistic(rows, targets, weights, prior, _PENALTY, scratch), 1)
    head = Head(scaler, coefficients, np.tile(prior, (weights.shape[1], 1)), kernel)
    head = head.times(np.full(weights.shape[1], sharpness, np.float32))
    chosen = head.probabilities(recoloured, of_exemplar).argmax(1)
    return head, np.where(chosen == len(taught), exemplars.labels, taught.take(chosen, mode="clip"))


def _spared(untouched: Tiles, labels: Indices, corrected: Indices) -> tuple[Floats, Floats]:
    """Some of the slides' other tiles, of classes that are neither taught nor much corrected, and their weights."""
    rows = np.flatnonzero((corrected[untouched.answers] <= STRAY_LABELS) & ~np.isin(untouched.answers, labels))
    rows = rows[choose_exemplars(untouched.answers[rows])] if len(rows) else rows
    weights = (1 - corrected[untouched.answers[rows]] / (STRAY_LABELS + 2)) * _UNTOUCHED_WEIGHT
    return untouched.inputs[rows], np.asarray(weights, np.float32)


def _scaler(
    sample: Floats, exemplars: Floats | None, widths: list[int], on_features: float, on_answer: float
) -> Scaler:
    """Members count alike, and the squared distance between the features of two exemplars is about `on_features`.

    With no exemplars, the labelled tiles' own spread is all that is known. It is smaller, and so is the reach.
    """
    mean = sample.mean(0)
    variance = sample.var(0) + 0.03 * mean**2 if exemplars is None else exemplars.var(0)
    *members, rest = np.split(variance, np.cumsum(widths))
    squares = []
    for member in members:
        floored = member + 0.03 * member.mean() + 1e-8
        squares.append(floored * 2 * max((member / floored).sum(), 1) * len(members) / on_features)
    squares += [np.full(len(rest) - COLOUR_WIDTH, 1 / on_answer), np.full(COLOUR_WIDTH, 1 / _ON_COLOUR)]
    return Scaler(mean, np.sqrt(np.concatenate(squares), dtype=np.float32))
