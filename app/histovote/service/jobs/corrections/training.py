"""One round of training: adapt the base model with the labels, publish it in the workspace, and redraw the maps."""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from histovote.arrays import Pixels
from histovote.errors import HistovoteError, InputError, NotFoundError
from histovote.heads.adaptation.adapt import Adapted, adapt_tiles
from histovote.imaging.decode import read_image
from histovote.imaging.windows import to_tile
from histovote.model.card import Card
from histovote.model.results import Identity
from histovote.progress import Status
from histovote.registry import Version
from histovote.service.jobs.corrections.labels import Labels
from histovote.service.jobs.corrections.rounds import INTERRUPTED, HeldBack, Round, Rounds, Step
from histovote.service.jobs.corrections.tiles import Example, by_slide, list_examples, read_tiles
from histovote.service.jobs.slides.records import Plan, SlideJob
from histovote.service.jobs.slides.scanning import UseModel
from histovote.service.jobs.slides.store import SlideJobs
from histovote.service.jobs.slides.tables import read_answers
from histovote.service.jobs.workspace import DamagedJobError
from histovote.service.models.registry import identity_of

MOST_TILES = 600
"""A few strokes can label thousands, and neighbours teach little more than one of them."""
MOST_NEW_CLASSES = 32

_REPORT_SECONDS = 0.25
_POLL_SECONDS = 0.05
_TRAINING_SHARE = 0.9


def train(jobs: SlideJobs, round: Round, use_model: UseModel, stopping: threading.Event) -> None:
    workspace, rounds, labels = jobs.workspace, Rounds(jobs.workspace), Labels(jobs)
    registry, reported = workspace.registry, 0.0

    def report(status: Status) -> None:
        nonlocal reported
        if stopping.is_set():
            raise InputError(INTERRUPTED.code, INTERRUPTED.message)
        if time.monotonic() - reported > _REPORT_SECONDS:
            reported = time.monotonic()
            rounds.update(progress=Step(step=status.step, fraction=status.fraction * _TRAINING_SHARE))

    base, everything = registry.resolve(round.base), list_examples(labels)
    card = base.card()
    if len({each.label for each in everything} - set(card.classes)) > MOST_NEW_CLASSES:
        raise InputError("too_many_classes", f"The labels may add {MOST_NEW_CLASSES} classes to a model, and no more.")
    workspace.check_room(sum(file.stat().st_size for file in base.folder.rglob("*")))
    examples, tiles, notes = _read(labels, choose(everything, MOST_TILES), card)
    assert registry.trained
    with use_model(identity_of(base)) as model:
        names, groups = [each.label for each in examples], [each.group for each in examples]
        name = registry.corrected_name(base)
        adapted = adapt_tiles(model, tiles, names, registry.trained, name, groups=groups, callback=report)
    if len(everything) > MOST_TILES:
        notes.append(f"It learnt from {len(examples):,} of the {len(everything):,} labels, spread over the classes.")
    if len(set(names)) == 1:
        notes.append("All labels are of one class, which may spread to similar tissue. Label some of that tissue too.")
    rounds.update(
        model=identity_of(adapted.version),
        classes=adapted.classes,
        held_back=_held_back(adapted),
        notes=[*adapted.trained.notes, *notes],
        progress=Step(step="Redrawing the maps", fraction=_TRAINING_SHARE),
    )
    changed = {}
    for job in _slides_to_redraw(labels, identity_of(base), round.slide):
        with suppress(NotFoundError, DamagedJobError):
            if (count := _redraw(jobs, job, adapted.version, stopping)) is not None:
                changed[job.id] = count
    rounds.update(state="done", changed=changed, progress=Step(step="Done", fraction=1))


def choose(examples: Sequence[Example], most: int) -> list[Example]:
    """Up to `most`, in their order. Classes take turns, and so do the slides of each class."""
    parts: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number in np.random.default_rng(0).permutation(len(examples)).tolist():
        parts[examples[number].label][examples[number].group].append(number)
    chosen = _in_turn([_in_turn(list(groups.values())) for groups in parts.values()])[:most]
    return [examples[number] for number in sorted(chosen)]


def _in_turn(lists: Sequence[Sequence[int]]) -> list[int]:
    return [item for _, item in sorted(pair for items in lists for pair in enumerate(items))]


def _read(labels: Labels, examples: Sequence[Example], card: Card) -> tuple[list[Example], Pixels, list[str]]:
    """Those that can be read as tiles of this model, their tiles, and a note for each slide or image that can't."""
    tiles: list[Pixels] = []
    kept: list[Example] = []
    notes = []
    for job, own in by_slide(examples):
        for part in [own] if job else [[each] for each in own]:
            try:
                if job:
                    tiles += list(read_tiles(labels, job, [each.tile for each in part], card.tile_size, card.mpp))
                else:
                    picture = read_image(labels.image_path(part[0].image))
                    tiles.append(to_tile(picture, card.tile_size, card.mpp, part[0].mpp, card.image_mpp))
                kept += part
            except HistovoteError as error:
                cause = labels.jobs.workspace.for_client(error.message)
                notes.append(f"{f'The labels of {job.stem} were' if job else 'An image was'} left out. {cause}")
    if not kept:
        raise InputError("no_labels", notes[0] if notes else "Nothing has a label yet.")
    return kept, np.stack(tiles), list(dict.fromkeys(notes))


def _held_back(adapted: Adapted) -> dict[str, HeldBack]:
    return {
        name: HeldBack(
            tiles=int(rows.sum()),
            before=int((adapted.before[rows] == label).sum()),
            after=int((adapted.after[rows] == label).sum()),
        )
        for label, name in enumerate(adapted.classes)
        if (rows := adapted.labels == label).any()
    }


def _slides_to_redraw(labels: Labels, base: Identity, first: str | None) -> list[SlideJob]:
    """Other slides keep their results until someone asks."""
    wanted = [job for job in labels.jobs.all() if job.id == first or labels.of_slide(job)]
    return sorted((job for job in wanted if job.plan.base == base and job.layout), key=lambda job: job.id != first)


def _redraw(jobs: SlideJobs, job: SlideJob, version: Version, stopping: threading.Event) -> int | None:
    """Queue the slide with the new version. Wait for what its embeddings give, and count the tiles that changed."""
    settings, files, old_classes = job.plan.settings, jobs.files(job), job.plan.classes
    before = read_answers(files.answers, len(old_classes)).labels[: len(files.embeddings)]
    plan = Plan.of(jobs.workspace.registry, version, settings.mpp, settings.tile_mpp, settings.fusion, False)
    job = jobs.scan_again(job.id, plan)
    answers = jobs.files(job).answers
    while len(answers) < len(before):
        now = jobs.get(job.id)
        if now.revision != job.revision or now.state == "failed" or stopping.wait(_POLL_SECONDS):
            return None
    after = read_answers(answers, len(plan.classes)).labels[: len(before)]
    # A class that an earlier round added may have another number in this one.
    names = [np.array([*classes, ""]) for classes in (old_classes, plan.classes)]
    return int(np.count_nonzero(names[0][before] != names[1][after])) if len(before) == len(after) > 0 else None
