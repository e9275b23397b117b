"""Find a timm or Transformers model, in a folder or on the Hugging Face Hub, and load it behind one interface."""

import inspect
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import timm
import torch
import transformers
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from timm.models._hub import load_state_dict_from_path

from histovote.errors import ModelError, NotFoundError, UsageError
from histovote.registry.disk import reading
from histovote.registry.import_settings import Preprocessing
from histovote_train.encoders.conversion import (
    PRESETS,
    EncoderOptions,
    Pooling,
    Preset,
    count_prefix_tokens,
    get_preset,
    preset_for_folder,
    preset_for_repository,
)


@dataclass(frozen=True)
class ModelFiles:
    name: str
    """What the encoder's record calls it. It is no path, since the record is copied into packs."""
    folder: Path
    preset: Preset | None
    weights: Path | None = None
    """The file of weights, if the user named one."""

    def read_json(self, name: str) -> dict[str, Any]:
        """One of its configuration files. A missing one is empty."""
        if not (path := self.folder / name).is_file():
            return {}
        try:
            with reading(str(path)):
                fields = json.loads(path.read_bytes())
        except ValueError as error:
            raise ModelError("bad_source", f"{path} is not valid JSON: {error}.") from error
        if not isinstance(fields, dict):
            raise ModelError("bad_source", f"{path} is not a model's configuration.")
        return fields

    def licence(self) -> str | None:
        """The preset's, else the one at the head of its model card."""
        if self.preset:
            return self.preset.licence
        card = self.folder / "README.md"
        text = card.read_text("utf-8-sig", "replace") if card.is_file() else ""
        stated = dict(re.findall(r"""^(license|license_name): *["']?([^"'\n]+)""", text.partition("\n---")[0], re.M))
        return stated.get("license_name") or stated.get("license")


def find_source(text: str, options: EncoderOptions) -> ModelFiles:
    chosen = get_preset(options.preset) if options.preset else None
    if (path := Path(text).expanduser()).exists():
        path = path.parent.resolve() / path.name if path.is_file() else path.resolve()
        folder, weights = (path.parent, path) if path.is_file() else (path, None)
        return ModelFiles(path.name, folder, chosen or preset_for_folder(folder), weights)
    if text.startswith((".", "/", "~")) or path.is_absolute():
        raise NotFoundError("source_not_found", f"There is no folder or file {text}.")
    name = re.sub(r"^(hf[-_]hub:|https://(huggingface|hf)\.co/)", "", text).strip("/")
    preset = preset_for_repository(name)
    repository = preset.repository if preset else name if "/" in name else f"timm/{name}"
    folder = _download(repository, with_code=options.trust_remote_code)
    return ModelFiles(f"{repository}@{folder.name}", folder, chosen or preset)


def _download(repository: str, *, with_code: bool) -> Path:
    """The model's folder in the hub's cache."""
    patterns = ["*.json", "README.md", "*.safetensors", *(["*.py"] if with_code else [])]
    access = (
        f"To get access, accept its terms at https://huggingface.co/{repository}, wait for approval, "
        "and sign in with `hf auth login` or set HF_TOKEN."
    )
    try:
        huggingface_hub.hf_hub_download(repository, "config.json")  # This one says why, if access is refused.
        folder = Path(huggingface_hub.snapshot_download(repository, allow_patterns=patterns))
        if not any(folder.glob("*.safetensors")):
            huggingface_hub.snapshot_download(repository, allow_patterns=["pytorch_model*.bin"])
    except GatedRepoError as error:
        raise UsageError("gated_model", f"{repository} is a gated model. {access}") from error
    except (RepositoryNotFoundError, HFValidationError) as error:
        raise NotFoundError(
            "source_not_found",
            f"There is no folder of that name, and the Hugging Face Hub shows no model {repository}. "
            f"If it is private, sign in with `hf auth login`. Presets: {', '.join(PRESETS)}.",
        ) from error
    except Exception as error:  # The hub's client passes on those of its HTTP library.
        raise ModelError(
            "download_failed",
            f"Can't download {repository}: {str(error).strip().partition(chr(10))[0].rstrip('.')}. "
            f"It may be a gated model. {access} On a closed network, run "
            f"`hf download {repository} --local-dir FOLDER` elsewhere, and give that folder as the source.",
        ) from error
    return folder


DEPTHS = 4


@dataclass(frozen=True)
class Features:
    embedding: torch.Tensor
    maps: list[torch.Tensor]
    """Feature maps `[N,h,w,K]` from up to `DEPTHS` depths, the last layer's last. Some networks show none."""


def pool_tokens(tokens: torch.Tensor, pooling: Pooling) -> torch.Tensor:
    if tokens.ndim != 3:
        raise UsageError("bad_pooling", "--pool is for vision transformers, and this network gives no tokens.")
    prefix = count_prefix_tokens(tokens.shape[1])
    if prefix == 0 and pooling != "mean":
        raise UsageError("bad_pooling", "This network has no class token. Use --pool mean.")
    parts = {"class": tokens[:, 0], "mean": tokens[:, prefix:].mean(1)}
    return torch.cat([parts[name] for name in pooling.split("+")], 1)


def as_map(values: torch.Tensor) -> torch.Tensor:
    """`[N,h,w,K]`, from tokens or from `[N,K,h,w]`."""
    if values.ndim == 4:
        return values.permute(0, 2, 3, 1)
    patches = values[:, count_prefix_tokens(values.shape[1]) :]
    return patches.unflatten(1, (round(patches.shape[1] ** 0.5), -1))


def spread_depths(count: int) -> list[int]:
    """Up to `DEPTHS` of `count` layers, evenly spaced, with the last."""
    return sorted({-(-count * part // DEPTHS) - 1 for part in range(1, DEPTHS + 1)})


class TimmNetwork(torch.nn.Module):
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


def load_timm(source: ModelFiles, size: int, pooling: Pooling | None) -> tuple[TimmNetwork, Preprocessing | None]:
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


_CLASS_TOKEN_TYPES = ("deit", "vit", "vit_msn")
"""Their embedding is the class token. Their `pooler_output` goes through a layer that is rarely trained."""


class TransformersNetwork(torch.nn.Module):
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


TorchNetwork = TimmNetwork | TransformersNetwork
"""Both take normalised pixels `[N,3,S,S]`. `embed` is the library's ordinary call, which checks the converted graph."""


def load_transformers(
    source: ModelFiles, pooling: Pooling | None, *, trust_remote_code: bool
) -> tuple[TransformersNetwork, Preprocessing | None]:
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
