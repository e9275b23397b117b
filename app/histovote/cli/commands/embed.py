"""`histovote embed`."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from histovote.cli import options
from histovote.cli.commands.predict import find_files
from histovote.cli.terminal import printable
from histovote.errors import InputError
from histovote.names import DEFAULT_ENCODER, DeviceChoice, Precision
from histovote.progress import Progress

if TYPE_CHECKING:
    from histovote.embedding.slides import SlideEmbedding

_FILE_SUFFIXES = (".h5", ".hdf5")
_MAX_LISTED = 10
_LARGEST_USUAL_TILE = 512


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(readable=False, path_type=Path))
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
    "--region",
    type=click.Path(exists=True, path_type=Path),
    help="Slides: only these QuPath annotations, as for `histovote slide`.",
)
@click.option(
    "--min-tissue", type=click.FloatRange(0, 1), default=0.5, metavar="SHARE", help="Slides: as for `histovote slide`."
)
@click.option("--scheduler", metavar="ADDRESS", help="Slides: spread them over this Dask cluster.")
@click.option("--force", is_flag=True, help="Slides: embed finished ones again.")
@options.device_option
@options.registry_option
def embed(
    paths: tuple[Path, ...],
    out: Path,
    encoder: str,
    precision: Precision | None,
    force: bool,
    device: DeviceChoice,
    registry: Path | None,
    **slide_options: Any,
) -> None:
    """Write the embeddings of tiles, or of the tissue in whole slides, as HDF5.

    \b
    histovote embed tiles/ --out tiles.h5 --encoder dinov2
    histovote embed slides/ --out features/ --encoder dinov2

    An image or a slide that can't be used is reported and left out, and the exit code is then 1.
    """
    from histovote.slides.readers.open import SCANNER_SUFFIXES

    if out.suffix.lower() not in _FILE_SUFFIXES or out.is_dir():
        common = {"encoder": encoder, "precision": precision, "force": force, "device": device, "registry": registry}
        _embed_slides(paths, out, common | slide_options)
        return
    context = click.get_current_context()
    given = [f"--{key.replace('_', '-')}" for key in slide_options if _was_typed(context, key)]
    if named := [*(f"{path} is a slide" for path in paths if path.suffix.lower() in SCANNER_SUFFIXES), *given]:
        cause = f"{named[0]} is for slides" if named[0] in given else named[0]
        raise click.UsageError(f"{cause}, and {out} would be a file of tiles. For slides, give a folder as --out.")
    _embed_tiles(paths, out, encoder, precision, device, registry)


def _was_typed(context: click.Context, name: str) -> bool:
    return context.get_parameter_source(name) is ParameterSource.COMMANDLINE


def _embed_tiles(
    paths: tuple[Path, ...],
    out: Path,
    name: str,
    precision: Precision | None,
    device: DeviceChoice,
    registry: Path | None,
) -> None:
    import histovote
    from histovote.embedding.tiles import embed_tiles

    files, problems = find_files(paths)
    with Progress() as progress:
        embedder = histovote.load_encoder(name, registry, device, precision)
        progress.say(f"{embedder.name} on {embedder.device}, {embedder.precision}")
        failures = embed_tiles(embedder, files, out, progress.step("Embedding", len(files), unit="images"))
    for path, error in failures[:_MAX_LISTED]:
        click.echo(printable(f"Error: {click.format_filename(path)}: {error.message}"), err=True)
    if failures:
        click.echo(f"{len(failures):,} of {len(files):,} images could not be used, and have no row.", err=True)
    count = len(files) - len(failures)
    click.echo(f"Wrote {count:,} x {embedder.embedding_size:,} features to {click.format_filename(out)}.")
    if problems or failures:
        raise SystemExit(1)


def _embed_slides(paths: tuple[Path, ...], out: Path, settings: dict[str, Any]) -> None:
    from histovote.embedding.slides import embed_slides

    def report(result: "SlideEmbedding") -> None:
        if result.error:
            progress.say(printable(f"{click.format_filename(result.scene.path)}: {result.error}"))
        else:
            outcome = "finished earlier" if result.tiles is None else f"{result.tiles:,} tiles"
            progress.say(f"{result.file.name}: {outcome}", err=False)

    _refuse_tiles(paths)
    with Progress() as progress:
        statuses = [result.status for result in embed_slides(paths, out, progress=progress, report=report, **settings)]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in ("embedded", "skipped", "failed"))
    click.echo(f"{counts}. The files are in {click.format_filename(out)}.")
    if "failed" in statuses:
        raise SystemExit(1)


def _refuse_tiles(paths: tuple[Path, ...]) -> None:
    """Say once that these are tiles, which would otherwise each fail as a slide."""
    from histovote.imaging.decode import read_header
    from histovote.slides.readers.find import find_slides
    from histovote.slides.readers.open import SCANNER_SUFFIXES

    advice = "To embed tiles, give a file as --out, such as tiles.h5."
    try:
        slides = find_slides(paths)
    except InputError as error:
        raise InputError(error.code, f"{error.message} {advice}") from error
    images = [path for path in slides[:_MAX_LISTED] if path.suffix.lower() not in SCANNER_SUFFIXES]
    with suppress(InputError):  # A slide may be no image to that reader.
        if len(images) > 1 and all(max(read_header(path).size) <= _LARGEST_USUAL_TILE for path in images):
            raise click.UsageError(f"{click.format_filename(images[0])} is a tile, not a slide. {advice}")
