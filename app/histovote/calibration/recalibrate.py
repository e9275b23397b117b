"""A new version of a model, with the same members and trust refitted on a lab's own tiles."""

import shutil
import tempfile
from pathlib import Path

import numpy as np

from histovote.arrays import Indices
from histovote.calibration.fit import fit_trust, shortfalls, supported_coverage, tiles_needed
from histovote.calibration.ood import PASSES
from histovote.calibration.probe_tiles import count_probe_tiles
from histovote.data.duplicates import link_copies
from histovote.data.labelled import LabelledTiles
from histovote.data.seen import SEEN_FILE, were_seen, write_seen_keys
from histovote.data.splits import Splitter
from histovote.data.tile_store import Keys, fingerprint, in_batches, store_tiles
from histovote.errors import InputError
from histovote.evaluation.report import REPORT_FOLDER
from histovote.evaluation.scoring import score_labelled
from histovote.model.card import CARD_FILE, Card
from histovote.model.model import Model
from histovote.progress import Progress
from histovote.recipes.workflow import Assembled, Trained, TrainRequest, publish
from histovote.registry.disk import copy_files

TEST_SHARE = 0.25
MIN_TILES = 10

# Keeps the list of seen tiles as training left it: an earlier calibration's tiles are fit to calibrate on again.
_TRAINED = "trained"


def recalibrate(
    model: Model, data: LabelledTiles, request: TrainRequest, coverage: float | None, seed: int, progress: Progress
) -> Trained:
    """Publish `model` again, calibrated on most of `data` and measured on the rest. `data` has the model's classes."""
    card = model.card
    with tempfile.TemporaryDirectory(prefix="histovote-") as scratch:
        draft = _copy_members(model, Path(scratch) / "draft")
        advance = progress.step("Reading", len(data))
        tiles = store_tiles(data, Path(scratch), card.tile_size, card.mpp, progress=advance, assumed=card.image_mpp)
        keys, copies = link_copies(in_batches(tiles))
        fresh, notes = _unseen(draft, keys)
        needed = tiles_needed(supported_coverage(len(fresh)) if coverage is None else coverage)
        fit, test, split_notes = _split(data.subset(fresh), copies[fresh], needed, seed)
        fit, test = fresh[fit], fresh[test]

        own, known = data.subset(fit), tiles.view(fit)
        advance = progress.step("Calibrating", len(fit) + count_probe_tiles(len(fit), PASSES), "tiles and copies")
        trust = fit_trust(
            model, known, own.labels, draft, coverage, seed, groups=own.groups, passes=PASSES, progress=advance
        )
        write_seen_keys(draft, keys[fit])
        origin = origin_of(model, len(fit), fingerprint(own, known))
        notes += [f"Calibrated {origin['from']} on {len(fit):,} tiles.", *split_notes]
        notes += shortfalls(trust, card, own.labels)
        card = next_card(card, name=request.name, trust=trust, data=card.data | {"calibration": origin})
        predictions = None
        if len(test):
            advance = progress.step("Testing", len(test))
            with Model(draft, card, model.device) as calibrated:
                predictions = score_labelled(calibrated, data.subset(test), progress=advance)
        return publish(request, Assembled(draft, card, predictions, notes), data.notes)


def copy_version(model: Model, draft: Path) -> Path:
    """Start a new version from the model's files, less its card and report."""
    shutil.rmtree(draft, ignore_errors=True)
    copy_files(model.folder, draft)
    (draft / CARD_FILE).unlink()
    shutil.rmtree(draft / REPORT_FOLDER, ignore_errors=True)
    return draft


def next_card(card: Card, **changes: object) -> Card:
    return Card.model_validate(card.model_dump(exclude={"created", "files", "version", "metrics"}) | changes)


def origin_of(model: Model, tiles: int, fingerprint: str) -> dict[str, object]:
    """What a card records of the version and the tiles that it was made from."""
    name = f"{model.card.name}@{model.card.version}"
    return {"from": name, "digest": model.digest, "tiles": tiles, "fingerprint": fingerprint}


def _copy_members(model: Model, draft: Path) -> Path:
    """The version's files, less all that belongs to its present calibration."""
    copy_version(model, draft)
    for name in model.card.trust.files if model.card.trust else ():
        (draft / name).unlink(missing_ok=True)
    (draft / _TRAINED).mkdir(exist_ok=True)
    seen, trained = draft / SEEN_FILE, draft / _TRAINED / SEEN_FILE
    source, target = (trained, seen) if "calibration" in model.card.data else (seen, trained)
    target.unlink(missing_ok=True)
    if source.exists():
        shutil.copyfile(source, target)
    return draft


def _unseen(folder: Path, keys: Keys) -> tuple[Indices, list[str]]:
    """Members are overconfident on the tiles that they learnt from, so those would give too little coverage."""
    fresh = np.flatnonzero(~were_seen(folder, keys))
    seen = len(keys) - len(fresh)
    note = f"{seen:,} of {len(keys):,} tiles were left out, since the model was trained or tuned on them."
    notes = [note] if seen else []
    if len(fresh) < MIN_TILES:
        need = f"Calibration needs at least {MIN_TILES} labelled tiles that are new to the model, and has {len(fresh)}."
        raise InputError("too_few_tiles", " ".join([need, *notes]))
    return fresh, notes


def _split(data: LabelledTiles, copies: Indices, needed: int, seed: int) -> tuple[Indices, Indices, list[str]]:
    """Tiles to fit on and tiles to measure on. Measuring never takes tiles that the conformal sets need."""
    least = needed if len(data) >= needed else 1
    spare = min(TEST_SHARE * len(data), len(data) - least - len(data.classes))
    for by_group in (True, False) if spare >= MIN_TILES else ():
        try:
            split = Splitter(data, copies, seed, by_group).split(0, spare / len(data))
        except InputError as error:
            if error.code != "cannot_split":
                raise
            continue
        if len(fit := np.union1d(split.train, split.validation)) >= least:
            return fit, split.test, list(split.notes)
    note = "No tiles could be spared to measure the result. Run `histovote evaluate` on others."
    return np.arange(len(data)), np.arange(0), [note]
