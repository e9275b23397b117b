"""`histovote embed`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from histovote.cli import options
from histovote.cli.printing import printable
from histovote.names import DEFAULT_ENCODER
from histovote.progress import Progress

if TYPE_CHECKING:
    from histovote.embedding.slides import SlideEmbedding

_MAX_LISTED = 10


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
    type=click.IntRange(8, 4096),
    metavar="PIXELS",
    help="Slides: a tile's side at that scale.  [default: the encoder's input]",
)
@click.option(
    "--region", type=options.EXISTING, help="Slides: only these QuPath annotations, as for `histovote slide`."
)
@click.option(
    "--min-tissue", type=click.FloatRange(0, 1), default=0.5, metavar="SHARE", help="Slides: as for `histovote slide`."
)
@click.option("--keep-rejected", is_flag=True, help="Slides: keep tiles that are blank, blurred or unlike H&E.")
@click.option("--coords-um", is_flag=True, help="Slides: give positions in micrometres, for STAMP's heat maps.")
@click.option("--scheduler", metavar="ADDRESS", help="Slides: spread them over this Dask cluster.")
@click.option("--force", is_flag=True, help="Slides: embed finished ones again.")
@options.device_option
@options.registry_option
def embed(paths: tuple[Path, ...], out: Path, **settings: Any) -> None:
    """Write the embeddings of tiles, or of the tissue in whole slides, as HDF5.

    \b
    histovote embed tiles/ --out tiles.h5 --encoder dinov2
    histovote embed slides/ --out features/ --encoder dinov2

    An image or a slide that can't be used is reported and left out, and the exit code is then 1.
    """
    import histovote
    from histovote.api.embed import TileEmbeddings

    def report(result: "SlideEmbedding") -> None:
        statuses.append(result.status)
        progress.say(printable(click.format_filename(str(result))), err=result.status == "failed")

    statuses: list[str] = []
    source = click.get_current_context().get_parameter_source
    given = {name: value for name, value in settings.items() if source(name) is not ParameterSource.DEFAULT}
    with Progress() as progress:
        done = histovote.embed(paths, out=out, progress=progress, report=report, **given)
    if isinstance(done, TileEmbeddings):
        for name, error in done.failures[:_MAX_LISTED]:
            click.echo(printable(f"Error: {name}: {error.message}"), err=True)
        if failed := len(done.failures):
            click.echo(f"{failed:,} of {failed + len(done):,} images could not be used, and have no row.", err=True)
        click.echo(f"Wrote {len(done):,} x {done.shape[1]:,} features to {click.format_filename(out)}.")
    else:
        failed = statuses.count("failed")
        counts = ", ".join(f"{statuses.count(status)} {status}" for status in ("embedded", "skipped", "failed"))
        click.echo(f"{counts}. The files are in {click.format_filename(out)}.")
    if failed:
        raise SystemExit(1)
