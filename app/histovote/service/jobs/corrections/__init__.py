"""Corrections: the labels that people give to tiles, their export, and the version that is trained on them."""
