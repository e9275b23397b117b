"""`histovote evaluate`: measure a model on labelled tiles."""

from pathlib import Path
from typing import Any

import click

import histovote
from histovote.cli.labelled import grades_option, map_option, reading_options, slide_options
from histovote.cli.options import device_option, fusion_option, model_option, mpp_option, registry_option


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@model_option
@reading_options
@slide_options
@grades_option
@map_option
@click.option(
    "--out", type=click.Path(file_okay=False, path_type=Path), help="Write the HTML, JSON and CSV report here."
)
@click.option(
    "--private", is_flag=True, help="Keep pixels, and the names of files, slides and patients, out of the report."
)
@click.option(
    "--part",
    type=click.Choice(["train", "validation", "test", "all"]),
    help="Which of the data's ready-made parts.  [default: test, if it has one]",
)
@fusion_option
@mpp_option
@registry_option
@device_option
def evaluate(data: Path, ref: str, **options: Any) -> None:
    """Measure a model on labelled tiles, or a slide model on labelled slides.

    DATA is a folder with one subfolder per class, or a CSV of path,label[,group].
    """
    from histovote.data.tile_store import unusable

    done = histovote.evaluate(data, ref, **options)
    click.echo("\n".join([f"{'Model':<14}{done.title}", *done.lines()]))
    if not done.report:
        click.echo("For plots and figures by class, add --out DIR.", err=True)
    if done.predictions and (unreadable := done.predictions.unreadable):
        raise unusable(unreadable, len(done.predictions) + len(unreadable))
