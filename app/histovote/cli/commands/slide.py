"""`histovote slide`"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from histovote.cli import options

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
    help="Scan only these QuPath annotations: a GeoJSON file, or a folder of them named after the slides.",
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
@click.option("--scheduler", metavar="ADDRESS", help="Spread the slides over this Dask cluster.")
@click.option("--force", is_flag=True, help="Scan finished slides again.")
@options.device_option
@options.registry_option
def slide(files: tuple[Path, ...], out: Path, ref: str, **settings: Any) -> None:
    """Classify the tissue of whole slides.

    FILE is a slide, a large image, or a folder of slides. Each gets a CSV, a GeoJSON for QuPath, a class map and a
    summary, and cohort.csv has a row for each. A rerun skips the slides that are finished.
    """
    from histovote.slides import scan_slides
    from histovote.slides.outputs.cohort_table import TABLE

    results = scan_slides(files, out, model=ref, progress=True, report=_report, **settings)
    statuses = [result.status for result in results]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in ("scanned", "skipped", "failed"))
    click.echo(f"{counts}. The table is {click.format_filename(out / TABLE)}.")
    if "failed" in statuses:
        raise SystemExit(1)


def _report(result: "SlideResult") -> None:
    if (summary := result.summary) is None:
        click.echo(click.format_filename(f"{result.path}: {result.error}"), err=True)
    elif result.status == "skipped":
        click.echo(f"{result.name}: finished earlier")
    elif not summary.tiles:
        small = any(side < tile for side, tile in zip(summary.geometry.size, summary.geometry.tile, strict=True))
        click.echo(f"{result.name}: {'smaller than one tile' if small else 'no tissue'}")
    else:
        largest = sorted(summary.classes.items(), key=lambda item: -item[1].share)[:3]
        shares = [f"{name} {found.share:.0%}" for name, found in largest if found.tiles]
        shares += [f"rejected {summary.rejected_share:.0%}"]
        click.echo(
            f"{result.name}: {summary.tiles:,} tiles, {summary.area_mm2:,.2f} mm2: {', '.join(shares)} "
            f"({summary.uncertain_share:.0%} uncertain)"
        )
