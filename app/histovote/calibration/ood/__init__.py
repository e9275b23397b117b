"""Fitting the tests that reject out-of-distribution tiles."""
