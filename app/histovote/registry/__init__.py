"""Folders of immutable versions and movable aliases."""

from histovote.registry.registry import Registry
from histovote.registry.version import Version

__all__ = ["Registry", "Version"]
