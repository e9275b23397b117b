"""`histovote compare`: paired tests between models, rules or members."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import histovote
from histovote.cli.labelled import map_option, reading_options, slide_options
from histovote.cli.options import device_option, mpp_option, registry_option

if TYPE_CHECKING:
    from histovote.evaluation.comparison import Comparison
    from histovote.slide_models.report import SlideComparison


@click.command()
@click.argument("names", metavar="FIRST OTHER...", nargs=-1, required=True)
@click.option("--data", type=click.Path(exists=True, path_type=Path), help="Test the models on these labelled tiles.")
@reading_options
@slide_options
@map_option
@mpp_option
@click.option(
    "--by",
    type=click.Choice(["runs", "groups", "tiles"]),
    help="What counts as a pair.  [default: the first of these that both have]",
)
@click.option("--format", "form", type=click.Choice(["text", "json"]), default="text")
@registry_option
@device_option
def compare(names: tuple[str, ...], form: str, **options: Any) -> None:
    """Test whether others are more accurate than the first.

    Each is a model, whose stored report is used unless --data is given, or a report's folder. Add :NAME for one of
    its members or rules, or :colour for the colour-only baseline, as in `compare ecnn:densenet121 ecnn`.
    """
    comparisons = histovote.compare(*names, **options)
    if form == "json":
        click.echo(json.dumps([each.model_dump() for each in comparisons], indent=1))
    else:
        click.echo("\n\n".join(map(_text, comparisons)))


def _text(found: "Comparison | SlideComparison") -> str:
    from histovote.evaluation.comparison import Comparison

    if not isinstance(found, Comparison):
        return str(found)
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
