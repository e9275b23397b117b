"""Cutting labelled tiles from annotated slides."""
