"""The commands that make a model from labelled data, or measure one on it."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import histovote
from histovote.cli import options
from histovote.cli.printing import say_how_to_serve

if TYPE_CHECKING:
    from histovote.recipes.workflow import Trained


@click.command()
@click.argument("data", type=options.EXISTING)
@click.option("--name", required=True, help="The model to publish under.")
@click.option("--recipe", metavar="NAME|FILE", help="See `histovote recipes`.  [default: default]")
@click.option("--encoder", "encoders", metavar="NAME", multiple=True, help="In place of the recipe's. Repeat for more.")
@click.option("--from", "parent", metavar="REF", help="Adapt this model with the tiles, which may add classes.")
@options.labelled_options
@options.grades_option
@click.option("--epochs", type=options.COUNT, metavar="N", help="For recipes that fine-tune, such as deep.")
@click.option("--set", "settings", metavar="KEY=VALUE", multiple=True, help="Change a recipe setting. Repeat for more.")
@click.option("--folds", type=click.IntRange(min=2), metavar="K", help="Cross-validate, and publish nothing.")
@click.option("--repeats", type=options.COUNT, metavar="N", help="Measure N seeds, and publish nothing.")
@click.option(
    "--out",
    type=options.FOLDER,
    help="Write a report here that shows and names tiles.  [default with --folds or --repeats: NAME-report]",
)
def train(data: Path, **given: Any) -> None:
    """Train a model on labelled tiles or slides, and publish it.

    DATA is a folder with one subfolder per class, or a CSV of path,label[,group]. With --slides it is a table of
    slides, and the model answers for a slide or a patient. If a run is stopped, the same command
    carries on where it was.
    """
    if not given["out"] and (given["folds"] or given["repeats"]):
        given["out"] = Path(f"{given['name']}-report")
    try:
        done = histovote.train(data, **given)
    except KeyboardInterrupt:
        click.echo("\nStopped. To carry on, run the same command.", err=True)
        raise SystemExit(130) from None
    _announce(done, given["registry"])


def _announce(done: "Trained", registry: Path | None) -> None:
    from histovote.registry import Registry

    click.echo("\n".join(done.lines()))
    if done.version:
        click.echo(f"Published {done.version}")
        say_how_to_serve(done.version, Registry(registry))


@click.command()
@click.argument("name", required=False)
def recipes(name: str | None) -> None:
    """List the built-in recipes, or print one to start your own from."""
    from histovote_train.config import load_recipe, recipe_names, recipe_path

    if name:
        click.echo(recipe_path(name).read_text(encoding="utf-8"), nl=False)
        return
    for each in recipe_names():
        recipe = load_recipe(each)
        click.echo(f"{each:10}{recipe.summary}")
        if recipe.paper:
            click.echo(f'{"":10}Paper: "{recipe.paper}"')


@click.command()
@click.argument("data", type=options.EXISTING)
@options.model_option
@click.option("--name", help="The model to publish under.  [default: REF's own, or NAME-calibrated for a bundled one]")
@click.option(
    "--coverage",
    type=float,
    metavar="SHARE",
    help="How often `plausible` must hold the true class.  [default: 0.99, or less with under 99 tiles]",
)
@options.labelled_options
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Decides which tiles are held back to measure on.")
def calibrate(data: Path, ref: str, **given: Any) -> None:
    """Fit a model's probabilities and verdicts to your own labelled tiles.

    Publishes a new version with the same members, with calibration, rejection and the scale check fitted anew.
    DATA is a folder with one subfolder per class, or a CSV of path,label[,group].
    """
    _announce(histovote.calibrate(data, ref, **given), given["registry"])


@click.command()
@click.argument("data", type=options.EXISTING)
@options.model_option
@options.labelled_options
@options.grades_option
@click.option("--out", type=options.FOLDER, help="Write the HTML, JSON and CSV report here.")
@click.option(
    "--private", is_flag=True, help="Keep pixels, and the names of files, slides and patients, out of the report."
)
@click.option(
    "--part",
    type=click.Choice(["train", "validation", "test", "all"]),
    help="Which of the data's ready-made parts.  [default: test, if it has one]",
)
@options.fusion_option
def evaluate(data: Path, ref: str, **given: Any) -> None:
    """Measure a model on labelled tiles, or a slide model on labelled slides.

    DATA is a folder with one subfolder per class, or a CSV of path,label[,group].
    """
    from histovote.data.tile_store import unusable

    done = histovote.evaluate(data, ref, **given)
    click.echo("\n".join([f"{'Model':<14}{done.title}", *done.lines()]))
    if not done.report:
        click.echo("For plots and figures by class, add --out DIR.", err=True)
    if done.predictions and (unreadable := done.predictions.unreadable):
        raise unusable(unreadable, len(done.predictions) + len(unreadable))


@click.command()
@click.argument("names", metavar="FIRST OTHER...", nargs=-1, required=True)
@click.option("--data", type=options.EXISTING, help="Test the models on these labelled tiles.")
@options.labelled_options
@click.option(
    "--by",
    type=click.Choice(["runs", "groups", "tiles"]),
    help="What counts as a pair.  [default: the first of these that both have]",
)
@click.option("--format", "form", type=click.Choice(["text", "json"]), default="text")
def compare(names: tuple[str, ...], form: str, **given: Any) -> None:
    """Test whether others are more accurate than the first.

    Each is a model, whose stored report is used unless --data is given, or a report's folder. Add :NAME for one of
    its members or rules, or :colour for the colour-only baseline, as in `compare ecnn:densenet121 ecnn`.
    """
    comparisons = histovote.compare(*names, **given)
    if form == "json":
        click.echo(json.dumps([each.model_dump() for each in comparisons], indent=1))
    else:
        click.echo("\n\n".join(map(str, comparisons)))
