"""A cohort: naming its slides, skipping those that are done, scanning the rest, and the table of them all."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from tqdm import tqdm

from histovote.errors import InputError, UsageError
from histovote.files import hash_file
from histovote.imaging.resample import check_mpp
from histovote.model.card import Card
from histovote.model.fusion import check_rule
from histovote.model.model import Model
from histovote.model.results import Identity
from histovote.names import DEFAULT_MODEL, DeviceChoice, FusionRule
from histovote.registry import Registry, Version
from histovote.slides.annotations import annotation_files, read_region
from histovote.slides.cluster import scan_on_cluster
from histovote.slides.errors import reading, writing
from histovote.slides.outputs import folder
from histovote.slides.outputs.cohort_table import write_table
from histovote.slides.outputs.file_names import name_slides, same_file
from histovote.slides.outputs.summary import Origin, Settings, Summary
from histovote.slides.readers.open import Place, find_slides
from histovote.slides.scan import Job, scan
from histovote.slides.tissue import MIN_TISSUE

if TYPE_CHECKING:
    from distributed.deploy.cluster import Cluster


@dataclass(frozen=True)
class SlideResult:
    path: Path
    name: str
    """What its files in the output folder start with."""
    status: Literal["scanned", "skipped", "failed"]
    summary: Summary | None = None
    error: InputError | None = None


def scan_slides(
    slides: Place | Iterable[Place],
    out: Place,
    *,
    model: str | Model = DEFAULT_MODEL,
    registry: Place | None = None,
    device: DeviceChoice = "auto",
    mpp: float | None = None,
    tile_mpp: float | None = None,
    region: Place | None = None,
    min_tissue: float = MIN_TISSUE,
    fusion: FusionRule | None = None,
    cascade: bool = False,
    scheduler: "str | Cluster | None" = None,
    force: bool = False,
    progress: bool = False,
    report: Callable[[SlideResult], None] | None = None,
) -> list[SlideResult]:
    """Classify the tissue of slides, or of folders of them, as `histovote slide` does.

    `model` is a REF or a loaded model, and `scheduler` an address or a Dask cluster. `progress` shows bars on a
    terminal, and `report` is given each result as it comes. A bad slide is a failed result, not an exception.
    """
    version, card, used = _identify(model, registry)
    settings = _settle(card, mpp, tile_mpp, fusion, cascade, min_tissue)
    paths, out = find_slides(slides), Path(out).absolute()
    if region is not None and not Path(region).is_dir():
        read_region(Path(region))  # One message for a bad file, not one for each slide.
    region_of = annotation_files(Path(region).absolute(), paths) if region is not None else lambda _: None
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
    earlier = folder.read_summaries(out)
    names = name_slides(paths, {name: summary.slide for name, summary in earlier.items()})

    results: dict[Path, SlideResult] = {}
    bar = tqdm(total=len(paths), unit="slide", leave=False, disable=None if progress and len(paths) > 1 else True)

    def record(path: Path, name: str, outcome: Summary | InputError, *, skipped: bool = False) -> None:
        if isinstance(outcome, InputError):
            results[path] = SlideResult(path, name, "failed", error=outcome)
        else:
            results[path] = SlideResult(path, name, "skipped" if skipped else "scanned", outcome)
        bar.update()
        if report:
            with tqdm.external_write_mode():
                report(results[path])

    jobs = []
    try:
        for path, name in zip(paths, names, strict=True):
            try:
                job = _plan(path, out, name, used, settings, region_of(path))
            except InputError as error:
                record(path, name, error)
                continue
            if not force and name in earlier and (summary := _reuse(job, earlier[name])):
                record(path, name, summary, skipped=True)
            else:
                jobs.append(job)
        if jobs:
            root = Registry(registry).root if isinstance(model, str) else version.folder.absolute().parents[1]
            here = _scan_here(jobs, version if isinstance(model, str) else model, device, progress)
            with closing(scan_on_cluster(jobs, scheduler, root, device) if scheduler else here) as outcomes:
                for job, outcome in outcomes:
                    record(job.path, job.name, outcome)
    finally:
        bar.close()
        # A network file system may be slow to show what workers wrote.
        fresh = {each.name: each.summary for each in results.values() if each.summary}
        failures = {each.name: (each.path, each.error.message) for each in results.values() if each.error}
        write_table(out, folder.read_summaries(out) | fresh, failures)
    return [results[path] for path in paths]


def _identify(model: str | Model, registry: Place | None) -> tuple[Version, Card, Identity]:
    """No model is loaded yet: a finished cohort needs none, and a cluster's client may have no GPU."""
    if isinstance(model, str):
        version = Registry(registry).resolve(model)
        card, digest = version.card(), version.digest()
    else:
        card, digest = model.card, model.digest
        version = Version(card.name, card.version, model.folder)
    return version, card, Identity(name=card.name, version=card.version, digest=digest)


def _settle(
    card: Card, mpp: float | None, tile_mpp: float | None, fusion: FusionRule | None, cascade: bool, min_tissue: float
) -> Settings:
    if not 0 <= min_tissue <= 1:
        raise UsageError("bad_share", f"--min-tissue is a share from 0 to 1, not {min_tissue:g}.")
    if card.mpp and tile_mpp not in (None, card.mpp):
        raise UsageError("bad_mpp", f"{card.name} takes tiles at {card.mpp:g} mpp. --mpp gives the slide's scale.")
    scale = card.mpp or tile_mpp
    if scale is None:
        raise UsageError(
            "no_model_mpp",
            f"{card.name} was trained on tiles of unknown scale, so it can't tell how much of a slide a tile is. "
            f"Give the micrometres per pixel of its {card.tile_size} px tiles with --tile-mpp.",
        )
    return Settings(
        mpp=None if mpp is None else check_mpp(mpp),
        tile_mpp=check_mpp(scale),
        fusion=check_rule(fusion or card.fusion),
        cascade=cascade,
        min_tissue=min_tissue,
    )


def _plan(path: Path, out: Path, name: str, model: Identity, settings: Settings, region: Path | None) -> Job:
    with reading():
        settings = settings.model_copy(update={"region_sha256": hash_file(region) if region else None})
        return Job(path, out, name, Origin.of(path), model, settings, region)


def _reuse(job: Job, summary: Summary) -> Summary | None:
    """An earlier result, if it is whole and is what this job would give."""
    same = (summary.model, summary.settings) == (job.model, job.settings) and same_file(summary.slide, job.origin)
    if not same or not folder.is_whole(job.out, job.name, summary):
        return None
    if summary.slide != job.origin:
        summary = summary.model_copy(update={"slide": job.origin})
        with folder.drafting(job.out, job.name) as draft:
            folder.publish(draft, job.out, job.name, summary)
    return summary


def _scan_here(
    jobs: Sequence[Job], model: Version | Model, device: DeviceChoice, progress: bool
) -> Generator[tuple[Job, Summary | InputError], None, None]:
    with closing(model.open(device)) if isinstance(model, Version) else nullcontext(model) as loaded:
        for job in jobs:
            yield job, _scan_one(loaded, job, progress)


def _scan_one(model: Model, job: Job, progress: bool) -> Summary | InputError:
    with tqdm(desc=job.name[:40], unit="tile", leave=False, disable=None if progress else True) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        try:
            return scan(model, job, show)
        except InputError as error:
            # A fresh error, since a traceback would keep the slide's arrays alive for the whole run.
            return InputError(error.code, error.message)
