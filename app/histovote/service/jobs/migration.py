"""Making a workspace's database, from the files in which earlier releases kept their records, if there are any.

Their embeddings are not carried over, since stored scans hold other features. What can't be read is left alone.
"""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from histovote.files import replacing
from histovote.model.ood import REASON_CODES
from histovote.service.jobs.database import Database
from histovote.service.jobs.labels import save_pixels, tile_label
from histovote.service.jobs.records import Label, Plan, Result, Round, Slide
from histovote.service.jobs.workspace import Workspace
from histovote.service.monitoring import log
from histovote.service.registry import Promotion
from histovote.slides.outputs.summary import Geometry, Summary, TileAnswers
from histovote.slides.stored_scan import Finished, Layout, StoredScan, named
from histovote.slides.tissue import Tissue

_DAMAGE = (FileNotFoundError, ValueError, LookupError, TypeError, ZeroDivisionError)


def migrate(workspace: Workspace) -> None:
    """The database appears whole or not at all, and only then do the files that it replaces go."""
    if workspace.db.path.exists():
        return
    root, replaced = workspace.root, [workspace.root / name for name in (".changed", ".lock")]
    with replacing(workspace.db.path) as draft:
        (db := Database(draft)).create()
        new = replace(workspace, db=db)

        def carry_over(pattern: str, convert: Callable[[Path, Any], object], *beside: str) -> None:
            for file in sorted(root.glob(pattern), key=_creation):
                try:
                    convert(file, json.loads(file.read_bytes()))
                    replaced.extend([file, *(path for each in beside for path in file.parent.glob(each.format(file)))])
                except _DAMAGE:
                    log("not_migrated", logging.WARNING, file=file.relative_to(root).as_posix())

        with db.changing():
            carry_over("jobs/*/job.json", lambda file, job: _job(new, file.parent, job), "*.rows")
            carry_over("jobs/*/labels.json", lambda file, labels: _tile_labels(new, file.parent, labels))
            carry_over("labelled-images/*.json", lambda file, label: _image_label(new, file, label), "{0.stem}.png")
            carry_over("training.json", lambda _, round: db.save(Round(**round)))
            carry_over("promotion.json", lambda _, promotion: db.save(Promotion(**promotion)))
    for file in replaced:
        file.unlink(missing_ok=True)
    for name in workspace.registry.trained_names():
        workspace.registry.name_latest(name)


def _creation(file: Path) -> tuple[str, str]:
    """Slides are listed in the order in which they are saved."""
    with suppress(*_DAMAGE):
        return json.loads(file.read_bytes())["created"], file.parent.name.zfill(32)
    return "", file.name


def _job(workspace: Workspace, folder: Path, job: dict[str, Any]) -> None:
    options = {name: job["plan"]["settings"][name] for name in ("mpp", "tile_mpp", "fusion", "cascade")}
    plan = Plan(**job["plan"], options={name: value for name, value in options.items() if value})
    id, outcome = f"{job['id']}/results-{job['revision']}", {name: job[name] for name in ("state", "error")}
    slide = Slide(**{name: job[name] for name in job.keys() & Slide.model_fields}, shown=id)
    result = Result(id=id, slide=slide.id, plan=plan, has_features=False, **outcome)
    workspace.db.save(slide)
    workspace.db.save(result)
    if not (old := job["layout"]):
        return
    corners, overview, masks = (_rows(folder / f"{name}.rows") for name in ("corners", "overview", "masks"))
    if (len(corners), len(overview), len(masks)) != (old["tiles"], old["overview_height"], old["overview_height"]):
        raise ValueError("A table is cut short.")
    # With no summary, the scan has yet to end, and then finds the origin and the downsample.
    guess = Geometry(size=old["size"], mpp=old["mpp"], tile=old["tile"], origin=(0, 0), downsample=1)
    geometry = summary.geometry if isinstance(summary := workspace.summary(slide, result), Summary) else guess
    same = {name: old[name] for name in ("tiles", "contrast_gain", "glass_colour", "device")}
    layout = Layout(slide=old["file"], settings=plan.settings, tile_size=plan.tile_size, geometry=geometry, **same)
    boxes = np.column_stack([corners["x"], corners["y"], np.broadcast_to(old["tile"], (len(corners), 2))])
    with StoredScan(workspace.scan_path(result)) as stored:
        stored.begin(layout, boxes, Tissue(overview["pixels"], masks["tissue"], masks["ink"], geometry.size))
        with suppress(*_DAMAGE):  # The scan has no answers yet.
            rows = _rows(folder / f"answers-{slide.revision}.rows")
            columns = {name: rows[name] for name in rows.dtype.names or () if name != "rejections"}
            answers = TileAnswers(**columns, reasons=np.array(REASON_CODES)[rows["rejections"]])
            stored.append(0, named(plan.key, answers))
            if summary and len(rows) == layout.tiles:
                stored.finish(plan.key, answers, Finished(classes=plan.classes))


def _rows(path: Path) -> NDArray[Any]:
    """A line of JSON gives the columns, and the rows follow. A kill may have left half of one."""
    header, _, data = path.read_bytes().partition(b"\n")
    kind = np.dtype([(name, kind, *map(tuple, shape)) for name, kind, *shape in json.loads(header)])
    return np.frombuffer(data, kind, len(data) // kind.itemsize)


def _tile_labels(workspace: Workspace, folder: Path, labels: dict[str, Any]) -> None:
    """The runner copies their pixels afterwards."""
    (slide,), (result,) = workspace.db.select(Slide, "id = ?", folder.name), workspace.results(folder.name)
    for tile, name in labels["tiles"].items():
        workspace.db.save(tile_label(slide, int(tile), name, result.plan.settings.tile_mpp))


def _image_label(workspace: Workspace, file: Path, label: dict[str, Any]) -> None:
    png = file.with_suffix(".png").read_bytes()
    save_pixels(workspace.db, workspace.db.save(Label(id=file.stem, **label)), png)
