"""`histovote train` and `histovote recipes`."""

from pathlib import Path
from typing import Any

import click

import histovote
from histovote.cli.labelled import grades_option, map_option, reading_options, slide_options
from histovote.cli.options import device_option, mpp_option, registry_option
from histovote.cli.published import announce


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--name", required=True, help="The model to publish under.")
@click.option("--recipe", metavar="NAME|FILE", help="See `histovote recipes`.  [default: default]")
@click.option(
    "--encoder",
    "encoders",
    metavar="NAME",
    multiple=True,
    help="Fit a head on this encoder, in place of the bundled three. Repeat it for more.",
)
@click.option("--from", "parent", metavar="REF", help="Adapt this model with the tiles, which may add classes.")
@map_option
@reading_options
@slide_options
@mpp_option
@grades_option
@click.option("--epochs", type=click.IntRange(min=1), metavar="N", help="For recipes that fine-tune, such as deep.")
@click.option("--set", "settings", metavar="KEY=VALUE", multiple=True, help="Change a recipe setting. Repeat for more.")
@click.option("--folds", type=click.IntRange(min=2), metavar="K", help="Cross-validate, and publish nothing.")
@click.option("--repeats", type=click.IntRange(min=1), metavar="N", help="Measure N seeds, and publish nothing.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write a report here that shows and names tiles.  [default with --folds or --repeats: NAME-report]",
)
@device_option
@registry_option
def train(data: Path, **options: Any) -> None:
    """Train a model on labelled tiles or slides, and publish it.

    DATA is a folder with one subfolder per class, or a CSV of path,label[,group]. With --slides it is a table of
    slides, and the model answers for a slide or a patient. If a run is stopped, the same command
    carries on where it was.
    """
    if not options["out"] and (options["folds"] or options["repeats"]):
        options["out"] = Path(f"{options['name']}-report")
    try:
        done = histovote.train(data, **options)
    except KeyboardInterrupt:
        click.echo("\nStopped. To carry on, run the same command.", err=True)
        raise SystemExit(130) from None
    announce(done, options["registry"])


@click.command()
@click.argument("name", required=False)
def recipes(name: str | None) -> None:
    """List the built-in recipes, or print one to start your own from."""
    from histovote_train.config.recipe import load_recipe, recipe_names, recipe_path

    if name:
        click.echo(recipe_path(name).read_text(encoding="utf-8"), nl=False)
        return
    for each in recipe_names():
        recipe = load_recipe(each)
        click.echo(f"{each:10}{recipe.summary}")
        if recipe.paper:
            click.echo(f'{"":10}Paper: "{recipe.paper}"')
