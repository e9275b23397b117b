"""Quantising a graph to 8-bit integers."""
