"""`histovote slide`"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from histovote.cli import options
from histovote.progress import Progress

if TYPE_CHECKING:
    from histovote.slides import SlideResult


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(readable=False, path_type=Path))
@click.option("--out", required=True, type=click.Path(file_okay=False, path_type=Path), help="The folder for results.")
@options.model_option
@options.mpp_option
@click.option(
    "--region",
    type=click.Path(exists=True, path_type=Path),
    help="Scan only these annotations: a GeoJSON or XML file, or a folder of them named after the slides.",
)
@click.option(
    "--patients",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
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
@click.option(
    "--min-tissue",
    type=click.FloatRange(0, 1),
    default=0.5,
    metavar="SHARE",
    help="How much of a tile must be tissue. 0 scans glass too.",
)
@click.option("--tile-mpp", type=float, metavar="X", help="The scale of the model's tiles, if its card has none.")
@options.fusion_option
@options.cascade_option
@click.option(
    "--keep-features/--no-features",
    default=True,
    help="Features let a corrected model or another head answer without the slide, and take more disk.",
)
@click.option("--scheduler", metavar="ADDRESS", help="Spread the slides over this Dask cluster.")
@click.option("--force", is_flag=True, help="Scan finished slides again, from their pixels.")
@options.device_option
@options.registry_option
def slide(files: tuple[Path, ...], out: Path, ref: str, **settings: Any) -> None:
    """Classify the tissue of whole slides.

    FILE is a slide, a large image, or a folder of slides. Each gets a map, a mask, outlines and tiles for QuPath,
    a CSV, a summary and a stored scan, and cohort.csv has a row for each. A rerun skips the slides that are finished.

    With a slide model, each gets one answer and a map of its tiles' shares, and FILE may be a file of features.
    """
    from histovote import scan
    from histovote.slides.cohort.tables import ANNOTATIONS, PATIENTS, SLIDES

    def report(result: "SlideResult") -> None:
        progress.say(click.format_filename(str(result)), err=result.status == "failed")
        statuses.append(result.status)

    statuses: list[str] = []
    with Progress() as progress:
        scan(files, ref, out=out, progress=progress, report=report, **settings)
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in ("scanned", "skipped", "failed"))
    click.echo(f"{counts}. The table is {click.format_filename(out / SLIDES)}.")
    for kind, table in (("annotation", out / ANNOTATIONS), ("patient", out / PATIENTS)):
        if table.exists():
            click.echo(f"Each {kind} has a row in {click.format_filename(table)}.")
    if "failed" in statuses:
        raise SystemExit(1)
