"""Folders of immutable versions and movable aliases."""
