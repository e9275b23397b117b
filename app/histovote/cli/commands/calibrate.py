"""`histovote calibrate`."""

from pathlib import Path

import click

from histovote.cli.labelled import map_option, read_tiles
from histovote.cli.options import device_option, group_by_option, model_option, mpp_option, registry_option
from histovote.cli.published import announce
from histovote.names import DeviceChoice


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
@group_by_option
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
    group_by: str | None,
    mapping: dict[str, str],
    mpp: float | None,
    seed: int,
    registry: Path | None,
    device: DeviceChoice,
) -> None:
    """Refit a model's trust on your own labelled tiles.

    Publishes a new version with the same members, and new temperatures, conformal sets, rejection and cascade.
    DATA is a folder with one subfolder per class, or a CSV of path,label[,group].
    """
    from histovote.calibration.recalibrate import recalibrate
    from histovote.evaluation.report import REPORT_FOLDER, summary_lines
    from histovote.registry import Registry

    models = Registry(registry)
    source = models.resolve(ref)
    name = name or (f"{source.name}-calibrated" if models.is_bundled(source.name) else source.name)
    labelled = read_tiles(data, group_by, "all", mpp).match(source.card().classes, mapping)
    click.echo(f"Calibrating {source} on {len(labelled):,} tiles", err=True)
    with source.open(device) as model:
        done = recalibrate(model, labelled, models, name, coverage=coverage, seed=seed)

    version = done.version
    click.echo("\n".join(done.notes))
    if done.metrics:
        click.echo("\n".join(summary_lines(done.metrics)))
        click.echo(f"Report: {version.folder / REPORT_FOLDER / 'report.html'}")
    announce(version, models)
