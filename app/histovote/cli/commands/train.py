"""`histovote train` and `histovote recipes`."""

import importlib.util
from pathlib import Path
from typing import Any

import click

from histovote.cli.labelled import check_writable, grades_option, map_option, read_tiles, reading_options
from histovote.cli.options import device_option, mpp_option, registry_option
from histovote.cli.published import announce
from histovote.errors import UsageError
from histovote.names import DeviceChoice

_NEEDS_EXTRA = (
    'This recipe fine-tunes networks, which needs the `train` extra: pip install ".[train]" in a clone, or '
    '"FILE.whl[train]" for a wheel. The recipe `default` needs no extra.'
)


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--name", required=True, help="The model to publish under.")
@click.option("--recipe", "source", metavar="NAME|FILE", help="See `histovote recipes`.  [default: default]")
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
@mpp_option
@grades_option
@click.option("--epochs", type=click.IntRange(min=1), metavar="N", help="For recipes that fine-tune, such as deep.")
@click.option("--set", "changes", metavar="KEY=VALUE", multiple=True, help="Change a recipe setting. Repeat for more.")
@click.option("--folds", type=click.IntRange(min=2), metavar="K", help="Cross-validate, and publish nothing.")
@click.option("--repeats", type=click.IntRange(min=1), metavar="N", help="Measure N seeds, and publish nothing.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write a report here that shows and names tiles.  [default with --folds or --repeats: NAME-report]",
)
@device_option
@registry_option
def train(
    data: Path,
    name: str,
    source: str | None,
    encoders: tuple[str, ...],
    parent: str | None,
    mapping: dict[str, str],
    mpp: float | None,
    epochs: int | None,
    changes: tuple[str, ...],
    folds: int | None,
    repeats: int | None,
    out: Path | None,
    device: DeviceChoice,
    registry: Path | None,
    **reading: Any,
) -> None:
    """Train a model on labelled tiles, and publish it.

    DATA is a folder with one subfolder per class, or a CSV of path,label[,group]. If a run is stopped, the same
    command carries on where it was.
    """
    others = {"--recipe": source, "--encoder": encoders, "--epochs": epochs, "--folds": folds, "--repeats": repeats}
    if parent and (clash := next((option for option, value in others.items() if value), None)):
        raise UsageError("bad_option", f"{clash} is for training a new model, and --from adapts one. Leave one out.")
    if mapping and not parent:
        raise UsageError("bad_option", "--map matches the data's classes to those of the model given with --from.")
    from histovote.evaluation.report import figure_lines
    from histovote.heads.adaptation.adapt import AdaptSettings, adapt
    from histovote.heads.recipe import HeadsRecipe
    from histovote.heads.train import train_heads
    from histovote.registry import Registry
    from histovote.training.workflow import TrainRequest
    from histovote_train.config.recipe import load_recipe, load_settings

    given = {"epochs": epochs, "mpp": mpp, "encoders": list(encoders)}
    stated = [*(f"{key}={value}" for key, value in given.items() if value not in (None, [])), *changes]
    recipe = load_settings(AdaptSettings, changes) if parent else load_recipe(source or "default", stated)
    if not isinstance(recipe, AdaptSettings | HeadsRecipe) and not importlib.util.find_spec("keras"):
        raise UsageError("no_train_extra", _NEEDS_EXTRA)
    request = TrainRequest(name, Registry(registry), out, folds, repeats)
    request.registry.check_publishable(name)
    labelled = read_tiles(data, "all", mpp if parent else None, **reading)
    if request.report_folder:
        check_writable(request.report_folder)

    try:
        if isinstance(recipe, AdaptSettings):
            with request.registry.load(parent or "", device) as model:
                done = adapt(model, labelled, request, recipe, mapping).trained
        elif isinstance(recipe, HeadsRecipe):
            done = train_heads(labelled, recipe, request, device)
        else:
            click.echo("Loading Keras, whose start-up notices can be ignored", err=True)
            from histovote_train.pipeline import fine_tune

            done = fine_tune(labelled, recipe, request)
    except KeyboardInterrupt:
        click.echo("\nStopped. To carry on, run the same command.", err=True)
        raise SystemExit(130) from None
    report = [*figure_lines(done.metrics), f"Report: {done.report / 'report.html'}"] if done.report else []
    click.echo("\n".join([*done.notes, *report]))
    if done.version:
        announce(done.version, request.registry)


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
