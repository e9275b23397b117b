"""`histovote evaluate`: measure a model on labelled tiles."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from histovote.cli.options import (
    device_option,
    fusion_option,
    group_by_option,
    model_option,
    mpp_option,
    registry_option,
)
from histovote.errors import UsageError
from histovote.names import DeviceChoice, FusionRule

if TYPE_CHECKING:
    from histovote.evaluation.labelled import Labelled
    from histovote.evaluation.outcomes import Outcomes
    from histovote.registry import Version


def _parse_map(_: click.Context, __: click.Parameter, pairs: Sequence[str]) -> dict[str, str]:
    mapping: dict[str, str] = {}
    for pair in pairs:
        ours, _sign, theirs = (text.strip() for text in pair.partition("="))
        if not (ours and theirs) or "=" in theirs:
            raise click.BadParameter(f"{pair!r} is not one DATA_CLASS=MODEL_CLASS, such as norm=mucosa.")
        if mapping.setdefault(ours.lower(), theirs) != theirs:
            raise click.BadParameter(f"{ours!r} is mapped twice.")
    return mapping


map_option: Callable[[Any], Any] = click.option(
    "--map",
    "mapping",
    metavar="OURS=THEIRS",
    multiple=True,
    callback=_parse_map,
    help="Count one of the data's classes as one of the model's, as in norm=mucosa. Repeat it for more.",
)


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@model_option
@group_by_option
@map_option
@click.option(
    "--out", type=click.Path(file_okay=False, path_type=Path), help="Write the HTML, JSON and CSV report here."
)
@click.option("--private", is_flag=True, help="Keep pixels, file names and group names out of the report.")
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
    group_by: str | None,
    mapping: dict[str, str],
    out: Path | None,
    private: bool,
    part: str | None,
    fusion: FusionRule | None,
    mpp: float | None,
    registry: Path | None,
    device: DeviceChoice,
) -> None:
    """Measure a model on labelled tiles.

    DATA is a folder with one subfolder per class, or a CSV of path,label[,group].
    """
    from histovote.evaluation.report import summary_lines, write_report
    from histovote.evaluation.store import unusable
    from histovote.model.card import read_card_and_digest
    from histovote.registry import Registry

    models = Registry(registry)
    version = models.resolve(ref)
    labelled = read_test_tiles(data, group_by, part, mpp).match(version.card().classes, mapping)
    if out:
        check_writable(out)
        private = private or out.resolve().is_relative_to(models.root.resolve())
    outcomes = score_version(version, labelled, device, fusion, skip_unreadable=True)

    notes = [*labelled.notes, *(f"The data's {ours} is counted as {theirs}." for ours, theirs in mapping.items())]
    notes.insert(0, f"The model is {version}, {read_card_and_digest(version.folder)[1]}.")
    title = str(version) if private else f"{version} on {data.resolve().name}"
    with tempfile.TemporaryDirectory(prefix="histovote-") as scratch:
        summary = write_report(out or Path(scratch), outcomes, title=title, notes=notes, private=private or not out)
    click.echo("\n".join([f"{'Model':<14}{version}", *summary_lines(summary)]))
    click.echo(
        f"Report: {out / 'report.html'}" if out else "For plots and figures by class, add --out DIR.", err=not out
    )
    if outcomes.unreadable:
        raise unusable(outcomes.unreadable, len(labelled))


def read_test_tiles(path: Path, group_by: str | None, part: str | None = None, mpp: float | None = None) -> "Labelled":
    """Read the tiles to test on, and tell the user how they were read."""
    from histovote.evaluation.labelled import read_labelled

    data = read_labelled(path, group_by)
    if part is None and data.parts:
        part = next((name for name in ("test", "validation") if name in data.parts), None)
    if part and part != "all":
        data = data.part(part)
    if mpp is not None:
        data = data.at_scale(mpp)
    for note in data.notes:
        click.echo(note, err=True)
    return data


def score_version(
    version: "Version",
    data: "Labelled",
    device: DeviceChoice,
    fusion: FusionRule | None = None,
    skip_unreadable: bool = False,
) -> "Outcomes":
    """Score the tiles, with a progress bar on a terminal."""
    from tqdm import tqdm

    from histovote.evaluation.scoring import score_labelled

    with (
        version.open(device) as model,
        tqdm(desc=str(version), total=len(data), unit="tile", disable=None, leave=False) as bar,
    ):
        return score_labelled(model, data, fusion=fusion, skip_unreadable=skip_unreadable, progress=bar.update)


def check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError("unwritable", f"Can't write the report in {folder}: {error.strerror}.") from error
