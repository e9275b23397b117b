"""Load a Transformers model."""

import inspect
from typing import Any

import torch
import transformers

from histovote.errors import ModelError, UsageError
from histovote.registry.onnx_import.settings import Preprocessing
from histovote_train.encoders.conversion import Pooling
from histovote_train.encoders.pytorch.network import Features, TorchNetwork, as_map, pool_tokens, spread_depths
from histovote_train.encoders.pytorch.sources import ModelFiles

_CLASS_TOKEN_TYPES = ("deit", "vit", "vit_msn")
"""Their embedding is the class token. Their `pooler_output` goes through a layer that is rarely trained."""


class TransformersNetwork(TorchNetwork):
    def __init__(self, model: Any, pooling: Pooling | None) -> None:
        super().__init__()
        # A model of images and text, such as CLIP, projects its image network's output.
        self.model = getattr(model, "vision_model", model)
        self.projection = getattr(model, "visual_projection", torch.nn.Identity())
        self.pooling = pooling
        resizable = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self.arguments = {"interpolate_pos_encoding": True} if resizable else {}

    def embed(self, pixels: torch.Tensor) -> torch.Tensor:
        return self._embedding(self.model(pixel_values=pixels, **self.arguments))

    def features(self, pixels: torch.Tensor) -> Features:
        output = self.model(pixel_values=pixels, output_hidden_states=True, **self.arguments)
        layers = (getattr(output, "hidden_states", None) or ())[1:]
        chosen = [layers[index] for index in spread_depths(len(layers))[:-1]]
        return Features(self._embedding(output), [as_map(values) for values in (*chosen, output.last_hidden_state)])

    def _embedding(self, output: Any) -> torch.Tensor:
        if self.pooling:
            return pool_tokens(output.last_hidden_state, self.pooling)
        if getattr(output, "pooler_output", None) is None:
            raise UsageError(
                "bad_pooling",
                "This network does not say how its tokens become one embedding. Use --pool class, mean or class+mean.",
            )
        return self.projection(output.pooler_output.flatten(1))


def load_transformers(
    source: ModelFiles, pooling: Pooling | None, *, trust_remote_code: bool
) -> tuple[TorchNetwork, Preprocessing | None]:
    """The network without any classifier, and the preprocessing that its configuration states."""
    config = source.read_json("config.json")
    if source.weights:  # Transformers picks the file itself, and might pick another.
        raise UsageError(
            "bad_source", f"This is a Transformers model. Give its folder, {source.folder}, as the source."
        )
    # Without its code, Transformers would load its own network of the same type, which may be another.
    if config.get("auto_map") and not trust_remote_code:
        raise UsageError(
            "remote_code",
            f"{source.name} comes with Python code of its own, which would run with your rights. "
            "If you trust its publisher, add --trust-remote-code.",
        )
    if pooling is None and config.get("model_type") in _CLASS_TOKEN_TYPES:
        pooling = "class"
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, loading = transformers.AutoModel.from_pretrained(
        source.folder,
        dtype=torch.float32,
        attn_implementation="eager",  # A configuration could otherwise name a kernel on the hub.
        use_kernels=False,  # By default it may fetch some from there, in place of its own layers.
        trust_remote_code=trust_remote_code,
        output_loading_info=True,
    )
    if missing := [key for key in loading["missing_keys"] if not (pooling and key.startswith("pooler."))]:
        raise ModelError("weights_differ", f"The weights of {source.name} lack {min(missing)}, which would be random.")
    if "pixel_values" not in inspect.signature(model.forward).parameters:
        raise ModelError("bad_source", f"{source.name} is a {config.get('model_type')} model, which takes no images.")
    return TransformersNetwork(model, pooling), _preprocessing(source)


def _preprocessing(source: ModelFiles) -> Preprocessing | None:
    stated = source.read_json("preprocessor_config.json") or source.read_json("processor_config.json")
    stated = stated.get("image_processor", stated)
    divisor = round(1 / stated.get("rescale_factor", 1 / 255), 6) if stated.get("do_rescale", True) else 1
    if stated.get("do_normalize") is False:
        return Preprocessing(divisor)
    if "image_mean" not in stated or "image_std" not in stated:
        return None
    mean, std = (torch.tensor(stated[key], dtype=torch.float64).expand(3) for key in ("image_mean", "image_std"))
    return Preprocessing(divisor, tuple(mean.tolist()), tuple(std.tolist()))
