"""A new version of a model, with the same members and trust refitted on a lab's own tiles."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
from histovote.evaluation.predictions import Predictions
from histovote.evaluation.report import REPORT_FOLDER, write_report
from histovote.evaluation.scoring import score_labelled
from histovote.model.card import CARD_FILE, Card
from histovote.model.model import Model
from histovote.progress import Progress
from histovote.registry import Registry, Version
from histovote.registry.disk import copy_files

TEST_SHARE = 0.25
MIN_TILES = 10

# Keeps the list of seen tiles as training left it: an earlier calibration's tiles are fit to calibrate on again.
_TRAINED = "trained"


@dataclass(frozen=True)
class Recalibrated:
    version: Version
    metrics: dict[str, Any]
    """Measured on tiles that were held back from the fit. Empty if none could be spared."""
    notes: list[str]
    predictions: Predictions | None


def recalibrate(
    model: Model,
    data: LabelledTiles,
    registry: Registry,
    name: str,
    *,
    coverage: float | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> Recalibrated:
    """Publish `model` as the next version of `name`, calibrated on most of `data` and measured on the rest."""
    registry.check_publishable(name)
    data, card = data.match(model.classes), model.card
    progress = progress or Progress(quiet=True)
    with tempfile.TemporaryDirectory(prefix="histovote-") as scratch:
        draft = _copy_members(model, Path(scratch) / "draft")
        advance = progress.step("Reading", len(data))
        tiles = store_tiles(data, Path(scratch), card.tile_size, card.mpp, progress=advance, assumed=card.image_mpp)
        keys, copies = link_copies(in_batches(tiles))
        fresh, notes = _unseen(draft, keys)
        data, tiles = data.subset(fresh), tiles.view(fresh)
        needed = tiles_needed(supported_coverage(len(data)) if coverage is None else coverage)
        fit, test, split_notes = _split(data, copies[fresh], needed, seed)

        advance = progress.step("Calibrating", _passes(len(fit)), "tiles and copies")
        own, known = data.subset(fit), tiles.view(fit)
        trust = fit_trust(
            model, known, own.labels, draft, coverage, seed, groups=own.groups, passes=PASSES, progress=advance
        )
        write_seen_keys(draft, keys[fresh][fit])
        notes += [f"Calibrated on {len(fit):,} tiles.", *split_notes, *shortfalls(trust, card, data.labels[fit])]
        origin = {
            "from": f"{card.name}@{card.version}",
            "digest": model.digest,
            "tiles": len(fit),
            "fingerprint": fingerprint(own, known),
        }
        kept = card.model_dump(exclude={"created", "files", "version", "metrics"})
        card = Card.model_validate(kept | {"name": name, "trust": trust, "data": card.data | {"calibration": origin}})
        predictions = None
        if len(test):
            with Model(draft, card, model.device) as calibrated:
                predictions = score_labelled(
                    calibrated, data.subset(test), progress=progress.step("Testing", len(test))
                )
            title = f"{name}: {origin['from']} recalibrated"
            metrics = write_report(draft / REPORT_FOLDER, predictions, title=title, notes=[*data.notes, *notes])
            card = card.model_copy(update={"metrics": metrics})
        return Recalibrated(registry.publish(draft, card), card.metrics, notes, predictions)


def _passes(tiles: int) -> int:
    """How often the members run, at most, to calibrate on this many tiles. One is on glass."""
    return tiles + count_probe_tiles(tiles, PASSES) + 1


def _copy_members(model: Model, draft: Path) -> Path:
    """The version's files, less all that belongs to its present calibration."""
    copy_files(model.folder, draft)
    for name in (CARD_FILE, *(model.card.trust.files if model.card.trust else ())):
        (draft / name).unlink(missing_ok=True)
    shutil.rmtree(draft / REPORT_FOLDER, ignore_errors=True)
    if "calibration" not in model.card.data:
        (draft / _TRAINED).mkdir(exist_ok=True)
        if (draft / SEEN_FILE).exists():
            shutil.copyfile(draft / SEEN_FILE, draft / _TRAINED / SEEN_FILE)
    elif (draft / _TRAINED / SEEN_FILE).exists():
        shutil.copyfile(draft / _TRAINED / SEEN_FILE, draft / SEEN_FILE)
    else:
        (draft / SEEN_FILE).unlink(missing_ok=True)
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
