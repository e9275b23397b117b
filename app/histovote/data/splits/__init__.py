"""Splitting labelled tiles for training, calibration and testing."""
