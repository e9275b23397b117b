"""`histovote calibrate`."""

from pathlib import Path
from typing import Any

import click

import histovote
from histovote.cli.labelled import map_option, reading_options, slide_options
from histovote.cli.options import device_option, model_option, mpp_option, registry_option
from histovote.cli.published import announce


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
@slide_options
@map_option
@mpp_option
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Decides which tiles are held back to measure on.")
@registry_option
@device_option
def calibrate(data: Path, ref: str, **options: Any) -> None:
    """Fit a model's probabilities and verdicts to your own labelled tiles.

    Publishes a new version with the same members, with calibration, rejection and the scale check fitted anew.
    DATA is a folder with one subfolder per class, or a CSV of path,label[,group].
    """
    announce(histovote.calibrate(data, ref, **options), options["registry"])
