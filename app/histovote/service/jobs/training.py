"""Rounds of training, and the versions that they leave."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress

import numpy as np

from histovote.arrays import Pixels
from histovote.errors import HistovoteError, InputError
from histovote.imaging.decode import read_image
from histovote.imaging.windows import to_tile
from histovote.model.card import Card
from histovote.model.model import Model
from histovote.model.results import Identity
from histovote.progress import Status
from histovote.registry import Version
from histovote.service.errors import HttpError
from histovote.service.jobs.database import Database
from histovote.service.jobs.labels import NO_PIXELS, keep_pixels, left_out, png_of, read_tiles
from histovote.service.jobs.records import PENDING, HeldBack, Label, Plan, Result, Round, Step
from histovote.service.jobs.workspace import CANCELLED, Workspace, new_id
from histovote.service.registry import identity_of
from histovote.slides.stored_scan import Columns, StoredScan

MOST_TILES = 600
"""A few strokes can label thousands, and neighbours teach little more than one of them."""
MOST_NEW_CLASSES = 32

_REPORT_SECONDS = 0.25
_UNTOUCHED, _UNTOUCHED_SLIDES, _BLOCK = 4000, 16, 2048

UseModel = Callable[[Identity], AbstractContextManager[Model]]


def latest_round(db: Database) -> Round | None:
    """It is stored as done once its version is published, and is given as running while slides are redrawn."""
    with db.reading():
        for round in db.select(Round, order="DESC", limit=1):
            if left := db.count(Result, f"{PENDING} AND round = ?", round.id):
                step = Step(step="Redrawing the maps", fraction=1 - left / (left + len(round.changed)))
                return round.model_copy(update={"state": "running", "progress": step})
            return round
    return None


def start_round(workspace: Workspace, base: Version, slide: str | None) -> Round:
    """It ends the redrawing of the round before."""
    with (db := workspace.db).changing():
        if db.count(Round, PENDING):
            raise HttpError(409, "busy", "A model is being trained. Wait for it to finish, or cancel it.")
        if not db.count(Label):
            raise InputError("no_labels", "Nothing has a label yet. Give some tiles a class first.")
        cancel_round(workspace)
        return db.save(Round(id=new_id(), base=str(base), slide=slide))


def update_round(db: Database, id: str, **changes: object) -> None:
    """Change a round that is being trained, or raise if it has been stopped."""
    with db.changing():
        if not (rounds := db.select(Round, "id = ? AND state = 'running'", id)):
            raise InputError("stopped", "Training was stopped.")
        db.save(rounds[0], **changes)


def cancel_round(workspace: Workspace) -> None:
    with (db := workspace.db).changing():
        for round in db.select(Round, PENDING):
            db.save(round, state="failed", error=CANCELLED)
        for result in db.select(Result, f"{PENDING} AND round NOT NULL"):
            workspace.withdraw(result)


def remove_trained(workspace: Workspace, version: Version) -> None:
    """With it go its results, but for those of slides that have no other."""
    db, identity = workspace.db, identity_of(version)
    with db.changing():
        results = [each for each in db.select(Result) if each.plan.model == identity]
        for result in results:
            workspace.withdraw(result)
        db.delete(*(each for each in db.select(Round) if each.model == identity))
        workspace.registry.remove_trained(version)
        db.touch()
    for result in results:
        workspace.remove_unused(result.slide)
        with StoredScan(workspace.scan_path(result)) as stored:
            if stored.layout and all(each.plan.model != identity for each in workspace.results(result.slide)):
                stored.forget(identity.digest)


def train(workspace: Workspace, round: Round, use_model: UseModel) -> None:
    """Adapt the base model with the labels, publish it in the workspace, and queue the redrawing."""
    from histovote.heads.adaptation.adapt import adapt_tiles

    db, registry, reported = workspace.db, workspace.registry, 0.0

    def report(status: Status) -> None:
        nonlocal reported
        if time.monotonic() - reported > _REPORT_SECONDS:
            reported = time.monotonic()
            update_round(db, round.id, progress=Step(step=status.step, fraction=status.fraction))

    keep_pixels(workspace)
    base, everything = registry.resolve(round.base), db.select(Label, f"NOT {NO_PIXELS}")
    card = base.card()
    if len({each.label for each in everything} - set(card.classes)) > MOST_NEW_CLASSES:
        raise InputError("too_many_classes", f"The labels may add {MOST_NEW_CLASSES} classes to a model, and no more.")
    workspace.check_room(sum(file.stat().st_size for file in base.folder.rglob("*")))
    tiles, notes = _read(workspace, choose(everything, MOST_TILES), card)
    if len(everything) > MOST_TILES:
        notes.append(f"It learnt from {len(tiles):,} of the {len(everything):,} labels, spread over the classes.")
    for mpp, count in Counter(each.mpp or each.own_mpp for each in tiles if not each.group and card.mpp).items():
        notes.append(f"Labelled images taken to be at {f'{mpp:.3g} mpp' if mpp else 'the usual scale'}: {count:,}.")
    names = [each.label for each in tiles]
    groups = [each.group or "" for each in tiles]
    assert registry.trained
    with use_model(identity_of(base)) as model:
        untouched = _untouched(workspace, _to_redraw(workspace, round)[:_UNTOUCHED_SLIDES], model.needs)
        pixels, name = np.stack(list(tiles.values())), registry.corrected_name(base)
        adapted = adapt_tiles(
            model, pixels, names, registry.trained, name, groups=groups, callback=report, untouched=untouched
        )
    held_back = {
        each.name: HeldBack(tiles=each.labelled, before=each.held_back_before, after=each.held_back_after)
        for each in adapted.effect.classes
        if each.labelled
    }
    try:
        with db.changing():
            outcome = {"model": identity_of(adapted.version), "classes": adapted.classes, "effect": adapted.effect}
            outcome |= {"held_back": held_back, "notes": [*adapted.trained.notes, *notes]}
            update_round(db, round.id, state="done", progress=Step(step="Done", fraction=1), **outcome)
            for shown in _to_redraw(workspace, round):
                plan = Plan.of(registry, adapted.version, shown.plan.options)
                workspace.queue(workspace.find(shown.slide)[0], plan, round=round.id, before=shown.plan)
                if shown.slide == round.slide:
                    workspace.show(shown.slide, plan)
            registry.name_latest(adapted.version.name)
    except InputError:  # It was cancelled while it was being published.
        registry.remove_trained(adapted.version)
        raise


def choose(labels: Sequence[Label], most: int) -> list[Label]:
    """Up to `most`, in their order. Classes take turns, and so do the slides of each class."""
    parts: dict[str, dict[str | None, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number in np.random.default_rng(0).permutation(len(labels)).tolist():
        parts[labels[number].label][labels[number].group].append(number)
    chosen = _in_turn([_in_turn(list(groups.values())) for groups in parts.values()])[:most]
    return [labels[number] for number in sorted(chosen)]


def _in_turn(lists: Sequence[Sequence[int]]) -> list[int]:
    return [item for _, item in sorted(pair for items in lists for pair in enumerate(items))]


def _read(workspace: Workspace, chosen: Sequence[Label], card: Card) -> tuple[dict[Label, Pixels], list[str]]:
    """Those that can be read as tiles of this model, and a note for each slide or image that can't."""
    tiles: dict[Label, Pixels] = {}
    notes = left_out(workspace.db)
    for slide in dict.fromkeys(each.slide for each in chosen if each.slide):
        # A model of another size or scale may look at more tissue than a label keeps.
        with suppress(HistovoteError):
            plan, own = workspace.find(slide)[1].plan, [each for each in chosen if each.slide == slide]
            if card.mpp and (plan.tile_size, plan.settings.tile_mpp) != (card.tile_size, card.mpp):
                tiles |= zip(own, read_tiles(workspace, own, card.tile_size, card.mpp), strict=True)
    for label in chosen:
        if label not in tiles and (png := png_of(workspace.db, label)):
            try:
                mpp = label.mpp or label.own_mpp
                tiles[label] = to_tile(read_image(png), card.tile_size, card.mpp, mpp, card.image_mpp)
            except InputError as error:
                notes.append(f"A label was left out. {workspace.cause(error).message}")
    if not tiles:
        raise InputError("no_labels", notes[0] if notes else "Nothing has a label yet.")
    return tiles, list(dict.fromkeys(notes))


def _to_redraw(workspace: Workspace, round: Round) -> list[Result]:
    """What the round's slide and the labelled ones show, if the new version can take its place."""
    base = workspace.registry.resolve(round.base).card()
    shown = workspace.shown("id = ? OR id IN (SELECT slide FROM labels)", round.slide)
    return sorted((each for each in shown if each.plan.is_like(base)), key=lambda each: each.slide != round.slide)


def _untouched(workspace: Workspace, results: Sequence[Result], needs: list[str]) -> Columns | None:
    """What was stored of an even sample of the tiles that have no label."""
    parts = []
    for result in results:
        with suppress(InputError), StoredScan(workspace.scan_path(result)) as stored:
            labelled = [each.tile for each in workspace.db.select(Label, "slide = ?", result.slide)]
            rows = np.setdiff1d(np.arange(stored.rows(*needs)), labelled)
            rows = np.random.default_rng(0).permutation(rows)[: _UNTOUCHED // len(results)]
            for block in np.unique(rows // _BLOCK).tolist():
                columns = stored.read(needs, block * _BLOCK, (block + 1) * _BLOCK)
                parts.append({key: columns[key][rows[rows // _BLOCK == block] % _BLOCK] for key in needs})
    return {key: np.concatenate([part[key] for part in parts]) for key in needs} if parts else None
