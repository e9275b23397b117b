"""`histovote compare`: paired tests between models, rules or members."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from histovote.cli.labelled import map_option, read_tiles, reading_options, score_version
from histovote.cli.options import device_option, mpp_option, registry_option
from histovote.errors import InputError
from histovote.names import DeviceChoice
from histovote.progress import Progress

if TYPE_CHECKING:
    from histovote.evaluation.comparison import Comparison, Pairing
    from histovote.evaluation.correctness import Correctness
    from histovote.registry import Registry


@click.command()
@click.argument("names", metavar="FIRST OTHER...", nargs=-1, required=True)
@click.option("--data", type=click.Path(exists=True, path_type=Path), help="Test the models on these labelled tiles.")
@reading_options
@map_option
@mpp_option
@click.option(
    "--by",
    "pairing",
    type=click.Choice(["runs", "groups", "tiles"]),
    help="What counts as a pair.  [default: the first of these that both have]",
)
@click.option("--format", "form", type=click.Choice(["text", "json"]), default="text")
@registry_option
@device_option
def compare(
    names: tuple[str, ...],
    data: Path | None,
    mapping: dict[str, str],
    mpp: float | None,
    pairing: "Pairing | None",
    form: str,
    registry: Path | None,
    device: DeviceChoice,
    **reading: Any,
) -> None:
    """Test whether others are more accurate than the first.

    Each is a model, whose stored report is used unless --data is given, or a report's folder. Add :NAME for one of
    its members or rules, or :colour for the colour-only baseline, as in `compare ecnn:densenet121 ecnn`.
    """
    if len(names) < 2:
        raise click.UsageError("Name two or more to compare.")
    if not data and (any(reading.values()) or mapping or mpp):
        raise click.UsageError("--group-by, --exclude, --column, --map and --mpp apply only with --data.")
    from histovote.evaluation.comparison import Candidate, compare_all
    from histovote.evaluation.correctness import Correctness
    from histovote.registry import Registry

    models = Registry(registry)
    wanted = [_split_name(name) for name in names]
    sources = dict.fromkeys(source for source, _ in wanted)
    if data:
        versions = {source: models.resolve(source) for source in sources}
        tiles = read_tiles(data, None, mpp, **reading)
        matched = {source: tiles.match(version.card().classes, mapping) for source, version in versions.items()}
        with Progress() as progress:
            correctness = {
                source: Correctness.of(score_version(versions[source], matched[source], device, progress))
                for source in sources
            }
    else:
        correctness = {source: _stored(source, models) for source in sources}
    candidates = [
        Candidate(name, correctness[source], part) for name, (source, part) in zip(names, wanted, strict=True)
    ]
    comparisons = compare_all(candidates, pairing)
    if form == "json":
        click.echo(json.dumps([each.model_dump() for each in comparisons], indent=1))
    else:
        click.echo("\n\n".join(map(_text, comparisons)))


def _split_name(name: str) -> tuple[str, str]:
    source, colon, part = name.rpartition(":")
    return (source, part) if colon and source and not Path(name).exists() else (name, "model")


def _stored(source: str, models: "Registry") -> "Correctness":
    from histovote.evaluation.correctness import CORRECTNESS_FILE, Correctness
    from histovote.evaluation.report import REPORT_FOLDER

    path = Path(source)
    folder = path.parent if path.is_file() and path.stem in ("report", "answers") else path
    if not (folder / CORRECTNESS_FILE).is_file() and len(path.parts) == 1 and not path.is_file():
        folder = models.resolve(source).folder / REPORT_FOLDER
    if not (folder / CORRECTNESS_FILE).is_file():
        raise InputError(
            "no_report",
            f"{source} has no report with {CORRECTNESS_FILE}. Give a folder that `evaluate --out` wrote, or test "
            "models on labelled tiles with --data.",
        )
    return Correctness.read(folder / CORRECTNESS_FILE)


def _text(found: "Comparison") -> str:
    interval = (
        " (95% interval {:+.2f} to {:+.2f})".format(*(100 * end for end in found.interval)) if found.interval else ""
    )
    t_test = "n/a: every pair differs by the same" if found.t is None else f"t = {found.t:.2f}, p = {found.t_p:.3g}"
    if found.uncorrected_t_p is not None:
        t_test += f" (uncorrected p = {found.uncorrected_t_p:.3g})"
    tally = f"{found.wins:,} better, {found.losses:,} worse, {found.pairs - found.wins - found.losses:,} tied"
    return "\n".join(
        [
            f"{found.second} against {found.first}",
            f"  Accuracy    {found.second_accuracy:.2%} against {found.first_accuracy:.2%}",
            f"  Pairs       {found.pairs:,} {found.pairing}: {tally}",
            f"  Difference  {100 * found.difference:+.2f} points, the mean over {found.pairing}{interval}",
            f"  Paired t    {t_test}",
            f"  Wilcoxon    p = {found.wilcoxon_p:.3g}",
            *(f"  Note: {note}" for note in found.notes),
        ]
    )
