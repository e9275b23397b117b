"""The commands that read slides: `slide`, `tiles` and `embed`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click import format_filename
from click.core import ParameterSource

import histovote
from histovote.cli import options
from histovote.cli.printing import printable
from histovote.errors import UsageError
from histovote.names import DEFAULT_ENCODER
from histovote.progress import Progress

if TYPE_CHECKING:
    from histovote.embedding.slides import SlideEmbedding
    from histovote.registry import Registry
    from histovote.slides import CutResult, SlideResult

_MAX_LISTED = 10


class _Report(Progress):
    """Prints each slide's result as it comes, and counts them by status."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def add(self, result: "SlideResult | SlideEmbedding") -> None:
        self.counts[result.status] += 1
        self.say(printable(format_filename(str(result))), err=result.status == "failed")

    def tally(self, done: str) -> str:
        return ", ".join(f"{self.counts[status]} {status}" for status in (done, "skipped", "failed"))


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=options.ANY_PATH)
@click.option("--out", required=True, type=options.FOLDER, help="The folder for results.")
@options.classifying_options
@options.scanning_options
@click.option(
    "--patients",
    type=options.EXISTING_FILE,
    help="A CSV or a workbook with the columns slide and patient. Adds a table with a row for each patient.",
)
@click.option(
    "--ratio",
    "ratios",
    multiple=True,
    metavar="'NAME=A/(A+B) [in ZONE]'",
    help="A ratio between classes' areas, such as 'tsr=stroma/(tumor+stroma) in tumor bed'. May be repeated.",
)
@click.option(
    "--zone",
    "zones",
    multiple=True,
    metavar="[NAME=]CLASS[:FROM..TO]",
    help="Measure a class's bed, or a band in um from its edge, such as margin=tumor:-500..500. May be repeated.",
)
@click.option(
    "--hotspot", type=float, metavar="UM", help="Find the field of this diameter where each ratio is highest."
)
@click.option(
    "--min-ratio-area",
    type=click.FloatRange(0),
    metavar="MM2",
    help="Leave a ratio empty if its denominator is smaller.  [default: 10 tiles]",
)
@click.option("--tile-mpp", type=float, metavar="X", help="The scale of the model's tiles, if its card has none.")
@options.cascade_option
@click.option(
    "--keep-features/--no-features",
    default=True,
    help="Features let a corrected model or another head answer without the slide, and take more disk.",
)
def slide(files: tuple[Path, ...], out: Path, ref: str, **settings: Any) -> None:
    """Classify the tissue of whole slides.

    FILE is a slide, a large image, or a folder of slides. Each gets a map, a mask, outlines and tiles for QuPath,
    a CSV, a summary and a stored scan, and cohort.csv has a row for each. A rerun skips the slides that are finished.

    With a slide model, each gets one answer and a map of its tiles' shares, and FILE may be a file of features.
    """
    from histovote.slides.cohort.tables import ANNOTATIONS, PATIENTS, SLIDES

    with _Report() as report:
        histovote.scan(files, ref, out=out, progress=report, report=report.add, **settings)
    click.echo(f"{report.tally('scanned')}. The table is {format_filename(out / SLIDES)}.")
    for kind, table in (("annotation", out / ANNOTATIONS), ("patient", out / PATIENTS)):
        if table.exists():
            click.echo(f"Each {kind} has a row in {format_filename(table)}.")
    if report.counts["failed"]:
        raise SystemExit(1)


@click.command()
@click.argument("slides", metavar="SLIDE...", nargs=-1, required=True, type=options.ANY_PATH)
@click.option(
    "--annotations",
    required=True,
    type=options.EXISTING,
    help="QuPath's GeoJSON, Aperio's or ASAP's XML, or a folder of them named after the slides.",
)
@click.option("--out", default="tiles", type=options.FOLDER, help="The training set to add to.")
@click.option("--group", metavar="NAME", help="The patient, where one has several slides.  [default: the slide's name]")
@options.mpp_option
@click.option("--tile-size", type=click.IntRange(16, 4096), metavar="PIXELS", help="[default: the model's]")
@click.option("--tile-mpp", type=float, metavar="X", help="The tiles' micrometres per pixel.  [default: the model's]")
@click.option(
    "--min-cover",
    type=click.FloatRange(0, 1, min_open=True),
    default=0.8,
    metavar="SHARE",
    help="How much of a tile must lie in its annotation.",
)
@click.option("--max-per-class", type=options.COUNT, metavar="N", help="Sample at most N of a class from a slide.")
@click.option(
    "--all-tiles", is_flag=True, help="Take every tile of a scan as checked, not only those that you reclassified."
)
@options.model_option
@options.opened_registry_option
def tiles(slides: tuple[Path, ...], annotations: Path, out: Path, ref: str, registry: "Registry", **given: Any) -> None:
    """Cut QuPath's annotations, or a scan's corrected tiles, into a training set.

    Tiles go in a folder for each class, and labels.csv gives their groups and scale. Runs with one --out add up,
    and tiles that you moved, relabelled or deleted stay so. The model gives only its tile size and scale.
    """
    from histovote.slides import cut_tiles

    tile_size, tile_mpp = given.pop("tile_size"), given.pop("tile_mpp")
    if tile_size is None or tile_mpp is None:
        card = registry.resolve(ref).card()
        tile_size, tile_mpp = tile_size or card.tile_size, card.mpp if tile_mpp is None else tile_mpp
        if tile_mpp is None:
            raise UsageError("no_model_mpp", f"{card.name} states no scale.", "tile_mpp")
    results = cut_tiles(slides, annotations, out, tile_size=tile_size, tile_mpp=tile_mpp, report=_report_cut, **given)
    if total := sum(result.added for result in results):
        click.echo(f"{total:,} tiles of {tile_size} px at {tile_mpp:g} mpp. The set is in {format_filename(out)}.")
    if any(result.error for result in results):
        raise SystemExit(1)


def _report_cut(result: "CutResult") -> None:
    counts = [
        f"{label} {count:,}{'' if count else ' (too small for a tile)'}" for label, count in result.counts.items()
    ]
    slide = f"{result.path}, scene {result.scene}" if result.scene else result.path
    kept = f". Your earlier corrections stay: {result.corrections_kept:,}" if result.corrections_kept else ""
    click.echo(format_filename(f"{slide}: {result.error or ', '.join(counts)}{kept}"), err=bool(result.error))


@click.command()
@options.paths_argument
@click.option(
    "--out",
    required=True,
    metavar="FILE.h5|DIR",
    type=click.Path(path_type=Path),
    help="For tiles, a file. For slides, a folder, which gets a file for each.",
)
@click.option("--encoder", metavar="NAME", default=DEFAULT_ENCODER, help="See `histovote encoders list`.")
@click.option(
    "--precision",
    type=click.Choice(["float32", "float16", "int8"]),
    help="int8 is faster on a CPU, and less exact.  [default: the cheapest that keeps the embeddings]",
)
@options.mpp_option
@click.option("--tile-mpp", type=float, default=0.5, metavar="X", help="Slides: the tiles' scale. 0.5 is 20x.")
@click.option(
    "--tile-size",
    type=options.SIDE,
    metavar="PIXELS",
    help="Slides: a tile's side at that scale.  [default: the encoder's input]",
)
@options.scanning_options
@click.option("--keep-rejected", is_flag=True, help="Slides: keep tiles that are blank, blurred or unlike H&E.")
@click.option("--coords-um", is_flag=True, help="Slides: give positions in micrometres, for STAMP's heat maps.")
@options.device_option
@options.registry_option
def embed(paths: tuple[Path, ...], out: Path, **settings: Any) -> None:
    """Write the embeddings of tiles, or of the tissue in whole slides, as HDF5.

    \b
    histovote embed tiles/ --out tiles.h5 --encoder dinov2
    histovote embed slides/ --out features/ --encoder dinov2

    An image or a slide that can't be used is reported and left out, and the exit code is then 1.
    """
    from histovote.api.embed import TileEmbeddings

    source = click.get_current_context().get_parameter_source
    given = {name: value for name, value in settings.items() if source(name) is not ParameterSource.DEFAULT}
    with _Report() as report:
        done = histovote.embed(paths, out=out, progress=report, report=report.add, **given)
    if isinstance(done, TileEmbeddings):
        for name, error in done.failures[:_MAX_LISTED]:
            click.echo(printable(f"Error: {name}: {error.message}"), err=True)
        if failed := len(done.failures):
            click.echo(f"{failed:,} of {failed + len(done):,} images could not be used, and have no row.", err=True)
        click.echo(f"Wrote {len(done):,} x {done.shape[1]:,} features to {format_filename(out)}.")
    else:
        failed = report.counts["failed"]
        click.echo(f"{report.tally('embedded')}. The files are in {format_filename(out)}.")
    if failed:
        raise SystemExit(1)
