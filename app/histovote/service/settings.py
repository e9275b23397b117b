"""The service's options and their defaults. This imports nothing heavy, so the CLI can show them in its help."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from histovote.names import DEFAULT_MODEL, DeviceChoice

MB = 2**20

_SITE = re.compile(r"(?:(https?)://)?(?:\[([0-9a-f:.]+)\]|([\w*.-]+?)\.?)(?::([0-9]{0,5}))?/?")


@dataclass(frozen=True)
class Settings:
    """Each field is an option of `histovote serve`, whose help says what it means."""

    host: str = "127.0.0.1"
    port: int = 8000
    ref: str = DEFAULT_MODEL
    registry: Path | None = None
    device: DeviceChoice = "auto"
    workers: int | None = None
    api_key: str | None = field(default=None, repr=False)
    allow_host: tuple[str, ...] = ()
    root_path: str = ""
    workspace: Path | None = None
    slides: Path | None = None
    scheduler: str | None = None
    max_slide_mb: int = 32_768
    workspace_mb: int = 262_144
    max_body_mb: int = 256
    max_files: int = 1000
    upload_timeout: float = 120
    queue_tiles: int = 4096
    queue_mb: int = 192
    model_memory_mb: int = 4096
    poll_interval: float = 0.5
    shutdown_delay: int = 0
    log_level: str = "info"


class Site(NamedTuple):
    scheme: str | None
    name: str
    port: int | None


def parse_site(text: str) -> Site:
    """The parts of `Host`, `Origin` or --allow-host, in lower case. The name is empty if the text is none of these."""
    if not (found := _SITE.fullmatch(text.strip().lower())):
        return Site(None, "", None)
    return Site(found[1], found[2] or found[3], int(found[4]) if found[4] else None)
