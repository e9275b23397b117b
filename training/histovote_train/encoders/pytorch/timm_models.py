"""Load a timm model."""

from typing import Any

import timm
import torch
from timm.models._hub import load_state_dict_from_path

from histovote.errors import ModelError
from histovote.registry.onnx_import.settings import Preprocessing
from histovote_train.encoders.conversion import Pooling
from histovote_train.encoders.presets import PRESETS
from histovote_train.encoders.pytorch.network import Features, TorchNetwork, as_map, pool_tokens, spread_depths
from histovote_train.encoders.pytorch.sources import ModelFiles


class TimmNetwork(TorchNetwork):
    def __init__(self, model: Any, pooling: Pooling | None) -> None:
        super().__init__()
        self.model, self.pooling = model, pooling

    def embed(self, pixels: torch.Tensor) -> torch.Tensor:
        return pool_tokens(self.model.forward_features(pixels), self.pooling) if self.pooling else self.model(pixels)

    def features(self, pixels: torch.Tensor) -> Features:
        model = self.model
        if not hasattr(model, "forward_intermediates"):
            return Features(self.embed(pixels), [])
        last, layers = model.forward_intermediates(pixels)
        embedding = pool_tokens(last, self.pooling) if self.pooling else model.forward_head(last)
        earlier = [as_map(layers[index]) for index in spread_depths(len(layers))[:-1]]
        channels_last = last.ndim == 4 and getattr(model, "output_fmt", None) == "NHWC"
        return Features(embedding, [*earlier, last if channels_last else as_map(last)])


def load_timm(source: ModelFiles, size: int, pooling: Pooling | None) -> tuple[TorchNetwork, Preprocessing | None]:
    """The network without its classifier, and the preprocessing that its configuration states."""
    config, preset = source.read_json("config.json"), source.preset
    architecture = config.get("architecture") or (preset and preset.architecture)
    if not timm.is_model(architecture):
        raise ModelError("bad_source", f"timm {timm.__version__} has no architecture {architecture!r}.")
    stated = config.get("pretrained_cfg", config)
    known = timm.models.get_pretrained_cfg(architecture)
    arguments = (preset.arguments if preset else {}) | config.get("model_args", {}) | {"num_classes": 0}
    if "mlp_layer" in arguments:
        arguments["mlp_layer"] = getattr(timm.layers, arguments["mlp_layer"])
    if stated.get("fixed_input_size", known and known.fixed_input_size) or "img_size" in arguments:
        arguments["img_size"] = size

    weights = (
        timm.models.load_state_dict(source.weights) if source.weights else load_state_dict_from_path(source.folder)
    )
    classifier = stated.get("classifier") or (known and known.classifier) or ()
    prefixes = tuple(f"{name}." for name in ([classifier] if isinstance(classifier, str) else classifier))
    weights = {key: value for key, value in weights.items() if not key.startswith(prefixes)}
    try:
        # timm passes over weights that don't fit, unless it is told that they hold no classifier.
        model = timm.create_model(
            architecture, pretrained=True, pretrained_cfg={"state_dict": weights, "num_classes": 0}, **arguments
        )
    except RuntimeError as error:
        raise ModelError(
            "weights_differ",
            f"The weights of {source.name} don't fit the network that its configuration describes "
            f"({' '.join(str(error).split())[:300]}). "
            f"If it is one of these, name it with --preset: {', '.join(PRESETS)}.",
        ) from error
    scaled = "mean" in stated and "std" in stated
    preprocessing = Preprocessing(mean=tuple(stated["mean"]), std=tuple(stated["std"])) if scaled else None
    return TimmNetwork(model, pooling), preprocessing
