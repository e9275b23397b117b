"""`histovote calibrate`."""

from pathlib import Path
from typing import Any

import click

from histovote.cli.labelled import map_option, read_tiles, reading_options
from histovote.cli.options import device_option, model_option, mpp_option, registry_option
from histovote.cli.published import announce
from histovote.names import DeviceChoice
from histovote.progress import Progress


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@model_option
@click.option("--name", help="The model to publish under.  [default: REF's own, or NAME-calibrated for a bundled one]")
@click.option(
    "--coverage",
    type=float,
    metavar="SHARE",
    help="How often `plausible` must hold the true class.  [default: 0.99, or less with under 99 tiles]",
)
@reading_options
@map_option
@mpp_option
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Decides which tiles are held back to measure on.")
@registry_option
@device_option
def calibrate(
    data: Path,
    ref: str,
    name: str | None,
    coverage: float | None,
    mapping: dict[str, str],
    mpp: float | None,
    seed: int,
    registry: Path | None,
    device: DeviceChoice,
    **reading: Any,
) -> None:
    """Fit a model's probabilities and verdicts to your own labelled tiles.

    Publishes a new version with the same members, with calibration, rejection and the scale check fitted anew.
    DATA is a folder with one subfolder per class, or a CSV of path,label[,group].
    """
    from histovote.calibration.recalibrate import recalibrate
    from histovote.evaluation.report import REPORT_FOLDER, figure_lines
    from histovote.registry import Registry

    models = Registry(registry)
    source = models.resolve(ref)
    name = name or (f"{source.name}-calibrated" if models.is_bundled(source.name) else source.name)
    labelled = read_tiles(data, "all", mpp, **reading)
    labelled = labelled.match(source.card().classes, mapping)
    click.echo(f"Calibrating {source} on {len(labelled):,} tiles", err=True)
    with source.open(device) as model, Progress() as progress:
        done = recalibrate(model, labelled, models, name, coverage=coverage, seed=seed, progress=progress)

    version = done.version
    click.echo("\n".join(done.notes))
    if done.metrics:
        click.echo("\n".join(figure_lines(done.metrics)))
        click.echo(f"Report: {version.folder / REPORT_FOLDER / 'report.html'}")
    announce(version, models)
