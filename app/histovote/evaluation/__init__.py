"""Labelled data, splits, metrics, calibration and reports."""
