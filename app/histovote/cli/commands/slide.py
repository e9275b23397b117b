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
    help="Scan only these QuPath annotations: a GeoJSON file, or a folder of them named after the slides.",
)
@click.option(
    "--patients",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A CSV with the columns slide and patient. Adds a table with a row for each patient.",
)
@click.option(
    "--ratio",
    "ratios",
    multiple=True,
    metavar="NAME=A/(A+B)",
    help="A ratio between the areas of classes, such as 'tsr=stroma/(tumor+stroma)'. May be repeated.",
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
    from histovote.slides.cohort.tables import ANNOTATIONS, PATIENTS, SLIDES

    def report(result: "SlideResult") -> None:
        progress.say(click.format_filename(_describe(result)), err=result.status == "failed")

    with Progress() as progress:
        results = scan_slides(files, out, model=ref, progress=progress, report=report, **settings)
    statuses = [result.status for result in results]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in ("scanned", "skipped", "failed"))
    click.echo(f"{counts}. The table is {click.format_filename(out / SLIDES)}.")
    for kind, table in (("annotation", out / ANNOTATIONS), ("patient", out / PATIENTS)):
        if table.exists():
            click.echo(f"Each {kind} has a row in {click.format_filename(table)}.")
    if "failed" in statuses:
        raise SystemExit(1)


def _describe(result: "SlideResult") -> str:
    from histovote.slides.cohort.tables import WRONG_MPP

    if (summary := result.summary) is None:
        return f"{result.path}{f', scene {result.scene}' if result.scene else ''}: {result.error}"
    if result.status == "skipped":
        return f"{result.name}: finished earlier"
    geometry = summary.geometry
    if summary.tiles:
        largest = sorted(summary.classes.items(), key=lambda item: -item[1].share)[:3]
        shares = ", ".join(f"{name} {found.share:.0%}" for name, found in largest if found.tiles)
        shares = f"{shares} ({summary.uncertain_share:.0%} uncertain)" if shares else "none classified"
        line = f"{summary.tiles:,} tiles, {summary.area_mm2:,.2f} mm2: {shares}; rejected {summary.rejected_share:.0%}"
    else:
        small = any(side < tile for side, tile in zip(geometry.size, geometry.tile, strict=True))
        line = "smaller than one tile" if small else "no tissue"
    notes = {
        f"pen ink {summary.ink_mm2:,.2f} mm2": summary.ink_mm2,
        f"faded, so contrast was raised {summary.contrast_gain:.1f} times": summary.contrast_gain > 1,
        WRONG_MPP: summary.wrong_scale,
        "read without the pyramid levels that don't match the full-size image": geometry.mismatched_levels,
    }
    return "; ".join([f"{result.name}: {line}", *(note for note, applies in notes.items() if applies)])
