"""`histovote train` and `histovote recipes`: the only commands that import `histovote_train`."""

import importlib.util
from pathlib import Path

import click

from histovote.cli.labelled import check_writable, read_tiles
from histovote.cli.options import group_by_option, mpp_option, registry_option
from histovote.cli.published import announce
from histovote.errors import UsageError

_NEEDS_EXTRA = 'Training needs the `train` extra: pip install ".[train]" in a clone, or "FILE.whl[train]" for a wheel.'


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--recipe", "source", metavar="NAME|FILE", default="default", help="See `histovote recipes`.")
@click.option("--name", required=True, help="The model to publish under.")
@group_by_option
@mpp_option
@click.option("--epochs", type=click.IntRange(min=1), metavar="N", help="For every member.  [default: the recipe's]")
@click.option("--set", "changes", metavar="KEY=VALUE", multiple=True, help="Change a recipe setting. Repeat for more.")
@click.option("--folds", type=click.IntRange(min=2), metavar="K", help="Cross-validate, and publish nothing.")
@click.option("--repeats", type=click.IntRange(min=1), metavar="N", help="Measure N seeds, and publish nothing.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write a report here that shows and names tiles.  [default with --folds or --repeats: NAME-report]",
)
@registry_option
def train(
    data: Path,
    source: str,
    name: str,
    group_by: str | None,
    mpp: float | None,
    epochs: int | None,
    changes: tuple[str, ...],
    folds: int | None,
    repeats: int | None,
    out: Path | None,
    registry: Path | None,
) -> None:
    """Train a model on labelled tiles, and publish it.

    DATA is a folder with one subfolder per class, or a CSV of path,label[,group]. If a run is stopped, the same
    command carries on from its last epoch.
    """
    from histovote.evaluation.report import summary_lines
    from histovote.registry import Registry
    from histovote_train.config.recipe import load_recipe

    given = [f"{key}={value}" for key, value in (("epochs", epochs), ("mpp", mpp)) if value is not None]
    recipe = load_recipe(source, [*given, *changes])
    if not importlib.util.find_spec("keras"):
        raise UsageError("no_train_extra", _NEEDS_EXTRA)
    models = Registry(registry)
    models.check_publishable(name)
    labelled = read_tiles(data, group_by, "all")
    measuring = bool(folds or repeats)
    out = out or (Path(f"{name}-report") if measuring else None)
    if out:
        check_writable(out)

    click.echo("Loading Keras, whose start-up notices can be ignored", err=True)
    from histovote_train import pipeline

    try:
        if out and measuring:
            done = pipeline.cross_validate(labelled, recipe, name, models, out, folds=folds, repeats=repeats or 1)
        else:
            done = pipeline.train(labelled, recipe, name, models, out)
    except KeyboardInterrupt:
        click.echo("\nStopped. Finished epochs are kept: run the same command to carry on.", err=True)
        raise SystemExit(130) from None
    click.echo("\n".join([*done.notes, *summary_lines(done.metrics), f"Report: {done.report / 'report.html'}"]))
    if done.version:
        announce(done.version, models)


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
