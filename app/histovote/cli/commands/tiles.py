"""`histovote tiles`"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from histovote.cli import options
from histovote.errors import UsageError

if TYPE_CHECKING:
    from histovote.slides import CutResult


@click.command()
@click.argument("slides", metavar="SLIDE...", nargs=-1, required=True, type=click.Path(readable=False, path_type=Path))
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
@click.option("--max-per-class", type=click.IntRange(1), metavar="N", help="Sample at most N of a class from a slide.")
@click.option(
    "--all-tiles", is_flag=True, help="Take every tile of a scan as checked, not only those that you reclassified."
)
@options.model_option
@options.registry_option
def tiles(
    slides: tuple[Path, ...],
    annotations: Path,
    out: Path,
    tile_size: int | None,
    tile_mpp: float | None,
    ref: str,
    registry: Path | None,
    **settings: Any,
) -> None:
    """Cut QuPath's annotations, or a scan's corrected tiles, into a training set.

    Tiles go in a folder for each class, and labels.csv gives their groups and scale. Runs with one --out add up,
    and tiles that you moved, relabelled or deleted stay so. The model gives only its tile size and scale.
    """
    from histovote.registry import Registry
    from histovote.slides import cut_tiles

    if tile_size is None or tile_mpp is None:
        card = Registry(registry).resolve(ref).card()
        tile_size, tile_mpp = tile_size or card.tile_size, card.mpp if tile_mpp is None else tile_mpp
        if tile_mpp is None:
            raise UsageError("no_model_mpp", f"{card.name} states no scale.", "tile_mpp")
    results = cut_tiles(slides, annotations, out, tile_size=tile_size, tile_mpp=tile_mpp, report=_report, **settings)
    if total := sum(result.added for result in results):
        click.echo(
            f"{total:,} tiles of {tile_size} px at {tile_mpp:g} mpp. The set is in {click.format_filename(out)}."
        )
    if any(result.error for result in results):
        raise SystemExit(1)


def _report(result: "CutResult") -> None:
    counts = [
        f"{label} {count:,}{'' if count else ' (too small for a tile)'}" for label, count in result.counts.items()
    ]
    slide = f"{result.path}, scene {result.scene}" if result.scene else result.path
    kept = f". Your earlier corrections stay: {result.corrections_kept:,}" if result.corrections_kept else ""
    click.echo(click.format_filename(f"{slide}: {result.error or ', '.join(counts)}{kept}"), err=bool(result.error))
