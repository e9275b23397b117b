"""`index.json`: a model's aliases, and the version numbers that it has used."""

from pathlib import Path

from pydantic import BaseModel, PositiveInt, ValidationError

from histovote.errors import ModelError
from histovote.files import replacing
from histovote.registry.disk import reading

INDEX_FILE = "index.json"


class Index(BaseModel, extra="allow"):
    """Unknown keys are kept, so that releases of different ages can share a registry."""

    aliases: dict[str, PositiveInt] = {}
    issued: list[PositiveInt] = []
    """Every number that was ever given out, so that a removed version's is not given again."""


def read_index(model_folder: Path) -> Index:
    what = f"the {INDEX_FILE} of {model_folder.name}"
    with reading(what):
        try:
            return Index.model_validate_json((model_folder / INDEX_FILE).read_text("utf-8-sig", "replace"))
        except FileNotFoundError:
            return Index()
        except ValidationError as error:
            problem = error.errors()[0]["msg"]
            raise ModelError("corrupt_index", f"Can't read {what}, which holds its aliases: {problem}.") from error


def write_index(model_folder: Path, index: Index) -> None:
    """Replace the index in one step, if it has changed. The caller holds the index lock."""
    if index == read_index(model_folder):  # Removing a version must work on a full disk.
        return
    with replacing(model_folder / INDEX_FILE) as draft:
        draft.write_bytes(index.model_dump_json(indent=2).encode() + b"\n")
