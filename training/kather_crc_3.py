"""Makes the bundled `kather-crc@3`: version 2, with more exemplars and their colours. Its answers are version 2's.

python training/kather_crc_3.py KATHER_2016_FOLDER
"""

import json
import shutil
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from histovote.data.duplicates import exact_keys
from histovote.data.labelled import read_labelled
from histovote.data.seen import were_seen
from histovote.data.tile_store import store_tiles
from histovote.evaluation.report import REPORT_FOLDER, stored_page
from histovote.heads.adaptation.exemplars import exemplars_of, write_exemplars
from histovote.model.integrity import seal
from histovote.model.model import Model
from histovote.runtime.graph_file import BORROWED_FILE

MODELS = Path(__file__).parents[1] / "models" / "kather-crc"


def make(kather: Path) -> None:
    source, folder = MODELS / "2", MODELS / "3"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(source, folder)
    with Model.open(source, "cpu") as model, tempfile.TemporaryDirectory() as scratch:
        card, data = model.card, read_labelled(kather).match(model.classes)
        tiles = store_tiles(data, Path(scratch), card.tile_size, card.mpp)
        # Tiles that the model has not seen stay fit to test it on.
        seen = np.flatnonzero(were_seen(source, exact_keys(tiles[:])))
        write_exemplars(folder, exemplars_of(model, tiles.view(seen), data.labels[seen]))
    notes = [*card.data["notes"], "Version 3 has version 2's networks and calibration, and more exemplars."]
    now = datetime.now(UTC).replace(microsecond=0)
    card = card.model_copy(update={"version": 3, "created": now, "data": card.data | {"notes": notes}})
    (folder / REPORT_FOLDER / "report.html").write_bytes(stored_page(folder / REPORT_FOLDER, card))
    seal(folder, card)
    borrowed = {path.name: f"2/{path.name}" for path in sorted(folder.glob("*.weights"))}
    for name in borrowed:
        (folder / name).unlink()
    (folder / BORROWED_FILE).write_text(json.dumps(borrowed, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    make(Path(sys.argv[1]))
