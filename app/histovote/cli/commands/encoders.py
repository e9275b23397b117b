"""`histovote encoders`: list, add and remove encoders."""

import json
from typing import TYPE_CHECKING, Any

import click

from histovote.cli import options
from histovote.cli.printing import echo_table
from histovote.errors import ModelError
from histovote.progress import Progress

if TYPE_CHECKING:
    from histovote.registry import Registry


@click.group()
def encoders() -> None:
    """List, add and remove encoders.

    An encoder is a frozen network that turns a tile into a vector, its embedding. `train` and `embed` use them.
    """


@encoders.command("list")
@options.format_option
@options.opened_registry_option
def list_(form: str, registry: "Registry") -> None:
    """List the bundled encoders and those that were added."""
    rows = [_facts(registry, name) for name in registry.encoders.names()]
    if form == "json":
        click.echo(json.dumps(rows, indent=2))
        return
    echo_table([("NAME", "INPUT", "EMBEDDING", "LICENCE", "SOURCE"), *map(_cells, rows)])


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    if "problem" in row:
        return row["name"], "", "", "", row["problem"]
    source = "bundled" if row["bundled"] else row["source"]
    return row["name"], f"{row['input_size']} px", str(row["embedding_size"]), row["licence"] or "not stated", source


def _facts(registry: "Registry", name: str) -> dict[str, Any]:
    """One that can't be read is listed with its problem, and hides no other."""
    try:
        encoder = registry.encoders.get(name)
    except ModelError as error:
        return {"name": name, "problem": error.message}
    facts = encoder.record.model_dump(mode="json", exclude={"format", "expected", "files", "borrowed"})
    return facts | {"digest": encoder.digest, "bundled": encoder.bundled}


@encoders.command()
@click.argument("source")
@click.option("--name", required=True, help="What to call the encoder.")
@click.option("--preset", metavar="NAME", help="The foundation model that a folder or a file holds, such as uni2.")
@options.preprocessing_options
@click.option(
    "--pool",
    "pooling",
    type=click.Choice(["class", "mean", "class+mean"]),
    help="A transformer's embedding: its class token, the mean of its patch tokens, or both.",
)
@click.option("--input-size", "--tile-size", type=options.SIDE, metavar="PIXELS", help="Its input.  [default: 224]")
@click.option("--output", metavar="NAME", help="ONNX: the output that holds the embedding, if there are several.")
@click.option("--licence", "--license", help="Shown on the card of each model that uses it.  [default: the source's]")
@click.option("--tiles", type=options.EXISTING_FOLDER, help="A folder of your own tiles, to check it on.")
@click.option("--trust-remote-code", is_flag=True, help="Run the Python code that comes with a Transformers model.")
@options.opened_registry_option
def add(source: str, name: str, registry: "Registry", **given: Any) -> None:
    """Convert a network, check it against its source, and keep it as an encoder.

    SOURCE is an ONNX file, or a timm or Transformers model: its folder, its name on the Hugging Face Hub, or one of
    the presets uni, uni2, virchow2, h-optimus-0, h0-mini, phikon, phikon-v2, midnight, lunit-dino and lunit-dino-8.

    \b
    histovote encoders add facebook/dinov2-small --name dinov2
    histovote encoders add net.onnx --name lab --preprocess imagenet
    """
    from histovote_train.encoders.add import add_encoder
    from histovote_train.encoders.conversion import EncoderOptions

    preprocessing = options.pop_preprocessing(given)
    chosen = EncoderOptions(preprocessing=preprocessing, **given)
    with Progress() as progress:
        record = add_encoder(registry, source, name, chosen, progress).record
    click.echo(f"Added {name} to {registry.root}. It gives the embeddings of {record.source}.")
    echo_table(
        [
            ("network", record.description),
            ("embedding", f"{record.embedding_size:,} numbers for a tile of {record.input_size} px"),
            ("licence", record.licence or "not stated"),
            *((key, f"cosine to float32: {each.cosine}") for key, each in record.graphs.items() if each.cosine),
        ]
    )


@encoders.command()
@click.argument("name")
@options.opened_registry_option
def remove(name: str, registry: "Registry") -> None:
    """Delete an encoder. The models that were trained on it keep working."""
    registry.encoders.remove(name)
    click.echo(f"Removed {name}.")
