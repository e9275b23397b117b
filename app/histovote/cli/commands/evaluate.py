"""`histovote evaluate`: measure a model on labelled tiles."""

from pathlib import Path
from typing import Any

import click

from histovote.cli.labelled import (
    check_writable,
    grades_option,
    map_option,
    read_tiles,
    reading_options,
    score_version,
)
from histovote.cli.options import (
    device_option,
    fusion_option,
    model_option,
    mpp_option,
    registry_option,
)
from histovote.names import DeviceChoice, FusionRule
from histovote.progress import Progress


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@model_option
@reading_options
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
def evaluate(
    data: Path,
    ref: str,
    mapping: dict[str, str],
    out: Path | None,
    private: bool,
    part: str | None,
    fusion: FusionRule | None,
    mpp: float | None,
    registry: Path | None,
    device: DeviceChoice,
    **reading: Any,
) -> None:
    """Measure a model on labelled tiles.

    DATA is a folder with one subfolder per class, or a CSV of path,label[,group].
    """
    from histovote.data.tile_store import unusable
    from histovote.evaluation.report import figure_lines, write_report
    from histovote.registry import Registry

    models = Registry(registry)
    version = models.resolve(ref)
    labelled = read_tiles(data, part, mpp, **reading)
    labelled = labelled.match(version.card().classes, mapping)
    if out:
        check_writable(out)
        private = private or out.resolve().is_relative_to(models.root.resolve())
    notes = [*labelled.notes, *(f"The data's {ours} is counted as {theirs}." for ours, theirs in mapping.items())]
    notes.insert(0, f"The model is {version}, {version.digest()}.")
    title = str(version) if private else f"{version} on {data.resolve().name}"
    with Progress() as progress:
        predictions = score_version(version, labelled, device, progress, fusion, skip_unreadable=True)
        progress.step("Computing the figures")
        figures = write_report(out, predictions, title=title, notes=notes, private=private)
    click.echo("\n".join([f"{'Model':<14}{version}", *figure_lines(figures)]))
    click.echo(
        f"Report: {out / 'report.html'}" if out else "For plots and figures by class, add --out DIR.", err=not out
    )
    if predictions.unreadable:
        raise unusable(predictions.unreadable, len(labelled))
