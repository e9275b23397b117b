"""ECNet: nuclei are segmented, and a dropout ELM and an attention ResNet classify what the mask leaves."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import keras
import numpy as np
from keras import layers

from histovote.data.tile_store import DiskArray
from histovote.errors import UsageError
from histovote_train.config import Augment, MemberSettings, Recipe
from histovote_train.fitting import Examples, forward, say
from histovote_train.methods.ecnet import elm
from histovote_train.methods.ecnet.segmenting import Options, make_segmenter
from histovote_train.networks.blocks import Tensor
from histovote_train.networks.classifier import add_backbone, add_head
from histovote_train.networks.ecnet import MIN_SIZE, attention_resnet
from histovote_train.run import Run

Trunk = Callable[[Tensor, MemberSettings], Tensor]


def train(run: Run) -> dict[str, keras.Model]:
    options = run.options(Options)
    _check_members(run.recipe, options)
    segmenter, run = make_segmenter(run, options)

    # The classifiers train on masked tiles, so that the segmenter runs once and not in every epoch.
    tiles = keras.Input((run.tile_size, run.tile_size, 3))
    masking = keras.Model(tiles, tiles * segmenter(tiles))
    run = replace(run, train=_masked(masking, run.train), validation=_masked(masking, run.validation))

    networks = {}
    for name, trunk in {"resnet": _resnet, "elm": add_backbone}.items():
        if (settings := run.recipe.members.get(name)) is None:
            continue
        build = partial(_build, trunk, settings, run.tile_size, len(run.classes))
        fitted = run.fit(name, settings, build) if name == "resnet" else _fit_elm(run, options, settings, build)
        networks[name] = build(segmenter)
        for layer, learnt in zip(_weighted_layers(networks[name]), _weighted_layers(fitted), strict=True):
            layer.set_weights(learnt.get_weights())
    return networks


def _check_members(recipe: Recipe, options: Options) -> None:
    members = recipe.members
    if set(members) - {"srcn", "elm", "resnet"} or set(members) == {"srcn"}:
        raise UsageError("bad_recipe", "ecnet's members are srcn, and elm or resnet or both.")
    if "elm" in members and len(members["elm"].hidden) != 1:
        raise UsageError("bad_recipe", "An ELM has one hidden layer: give members.elm.hidden one width.")
    if options.masks is not None and "srcn" not in members:
        raise UsageError("bad_recipe", "options.masks needs the member srcn.")
    if options.masks is not None and (members["srcn"].augment != Augment() or members["srcn"].balance != "none"):
        raise UsageError("bad_recipe", "srcn takes no augment or balance. Set them under members.resnet.")


def _masked(masking: keras.Model, examples: Examples) -> Examples:
    assert isinstance(examples.inputs, DiskArray)
    say(f"Finding the nuclei of {len(examples):,} tiles")
    batches = (batch.round().astype(np.uint8) for batch in forward(masking, examples.inputs, "nuclei"))
    return replace(examples, inputs=DiskArray.write(examples.inputs.folder, batches))


def _build(
    trunk: Trunk, settings: MemberSettings, tile_size: int, classes: int, segmenter: keras.Model | None = None
) -> keras.Model:
    """A classifier of masked tiles or, with a segmenter in front, of whole ones."""
    tiles = keras.Input((tile_size, tile_size, 3), name="tiles")
    masked = tiles if segmenter is None else tiles * segmenter(tiles)
    return keras.Model(tiles, add_head(trunk(masked, settings), settings, classes))


def _resnet(masked: Tensor, settings: MemberSettings) -> Tensor:
    x = layers.Rescaling(1 / 127.5, offset=-1)(masked)
    size = max(settings.input_size or x.shape[1], MIN_SIZE)
    return attention_resnet(x if size == x.shape[1] else layers.Resizing(size, size)(x))


def _fit_elm(run: Run, options: Options, settings: MemberSettings, build: Callable[[], keras.Model]) -> keras.Model:
    network, train, validation = run.features("elm", settings, build)
    hidden = elm.random_layer(train.inputs, settings.hidden[0], run.recipe.seed)
    output = elm.solve_output(hidden, train, len(run.classes), settings.dropout, options.ridge)
    *_, hidden_layer, output_layer = _weighted_layers(network)
    hidden_layer.set_weights(hidden)
    output_layer.set_weights(elm.as_logits(hidden, output, validation))
    return network


def _weighted_layers(network: keras.Model) -> list[keras.Layer]:
    return [layer for layer in network.layers if layer.weights and not isinstance(layer, keras.Model)]
