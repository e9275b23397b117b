"""Find a model's files: in a folder, or on the Hugging Face Hub."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from histovote.errors import ModelError, NotFoundError, UsageError
from histovote.registry.disk import reading
from histovote_train.encoders.conversion import EncoderOptions
from histovote_train.encoders.presets import PRESETS, Preset, get_preset, preset_for_folder, preset_for_repository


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
    try:
        huggingface_hub.hf_hub_download(repository, "config.json")  # This one says why, if access is refused.
        folder = Path(huggingface_hub.snapshot_download(repository, allow_patterns=patterns))
        if not any(folder.glob("*.safetensors")):
            huggingface_hub.snapshot_download(repository, allow_patterns=["pytorch_model*.bin"])
    except GatedRepoError as error:
        raise UsageError("gated_model", f"{repository} is a gated model. {_how_to_get_access(repository)}") from error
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
            f"It may be a gated model. {_how_to_get_access(repository)} On a closed network, run "
            f"`hf download {repository} --local-dir FOLDER` elsewhere, and give that folder as the source.",
        ) from error
    return folder


def _how_to_get_access(repository: str) -> str:
    return (
        f"To get access, accept its terms at https://huggingface.co/{repository}, wait for approval, "
        "and sign in with `hf auth login` or set HF_TOKEN."
    )
