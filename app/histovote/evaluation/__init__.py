"""Measuring a model on labelled tiles: metrics, comparisons and the report."""
