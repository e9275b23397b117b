"""`histovote encoders`: list, add and remove encoders."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from histovote.cli.options import format_option, preprocessing_options, read_preprocessing, registry_option
from histovote.cli.printing import echo_table
from histovote.errors import ModelError

if TYPE_CHECKING:
    from histovote.registry.encoder import EncoderStore


@click.group()
def encoders() -> None:
    """List, add and remove encoders.

    An encoder is a frozen network that turns a tile into a vector, its embedding. `train` and `embed` use them.
    """


@encoders.command("list")
@format_option
@registry_option
def list_(form: str, registry: Path | None) -> None:
    """List the bundled encoders and those that were added."""
    from histovote.registry import Registry

    store = Registry(registry).encoders
    rows = [_facts(store, name) for name in store.names()]
    if form == "json":
        click.echo(json.dumps(rows, indent=2))
        return
    cells = [
        (row["name"], "", "", "", row["problem"])
        if "problem" in row
        else (
            row["name"],
            f"{row['input_size']} px",
            str(row["embedding_size"]),
            row["licence"] or "not stated",
            "bundled" if row["bundled"] else row["source"],
        )
        for row in rows
    ]
    echo_table([("NAME", "INPUT", "EMBEDDING", "LICENCE", "SOURCE"), *cells])


def _facts(store: "EncoderStore", name: str) -> dict[str, Any]:
    """One that can't be read is listed with its problem, and hides no other."""
    try:
        encoder = store.get(name)
    except ModelError as error:
        return {"name": name, "problem": error.message}
    facts = encoder.record.model_dump(mode="json", exclude={"format", "expected", "files", "borrowed"})
    return facts | {"digest": encoder.digest, "bundled": encoder.bundled}


@encoders.command()
@click.argument("source")
@click.option("--name", required=True, help="What to call the encoder.")
@click.option("--preset", metavar="NAME", help="The foundation model that a folder or a file holds, such as uni2.")
@preprocessing_options
@click.option(
    "--pool",
    "pooling",
    type=click.Choice(["class", "mean", "class+mean"]),
    help="A transformer's embedding: its class token, the mean of its patch tokens, or both.",
)
@click.option(
    "--input-size", "--tile-size", type=click.IntRange(8, 4096), metavar="PIXELS", help="Its input.  [default: 224]"
)
@click.option("--output", metavar="NAME", help="ONNX: the output that holds the embedding, if there are several.")
@click.option("--licence", "--license", help="Shown on the card of each model that uses it.  [default: the source's]")
@click.option(
    "--tiles",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder of your own tiles, to check it on.",
)
@click.option("--trust-remote-code", is_flag=True, help="Run the Python code that comes with a Transformers model.")
@registry_option
def add(source: str, name: str, registry: Path | None, **options: Any) -> None:
    """Convert a network, check it against its source, and keep it as an encoder.

    SOURCE is an ONNX file, or a timm or Transformers model: its folder, its name on the Hugging Face Hub, or one of
    the presets uni, uni2, virchow2, h-optimus-0, h0-mini, phikon, phikon-v2, midnight, lunit-dino and lunit-dino-8.

    \b
    histovote encoders add facebook/dinov2-small --name dinov2
    histovote encoders add net.onnx --name lab --preprocess imagenet
    """
    from histovote.progress import Progress
    from histovote.registry import Registry
    from histovote_train.encoders.add import add_encoder
    from histovote_train.encoders.conversion import EncoderOptions

    preprocessing = read_preprocessing(*(options.pop(key) for key in ("preprocess", "mean", "std", "bgr")))
    models, chosen = Registry(registry), EncoderOptions(preprocessing=preprocessing, **options)
    with Progress() as progress:
        record = add_encoder(models, source, name, chosen, progress).record
    click.echo(f"Added {name} to {models.root}. It gives the embeddings of {record.source}.")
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
@registry_option
def remove(name: str, registry: Path | None) -> None:
    """Delete an encoder. The models that were trained on it keep working."""
    from histovote.registry import Registry

    Registry(registry).encoders.remove(name)
    click.echo(f"Removed {name}.")
