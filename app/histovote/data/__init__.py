"""Labelled tiles: finding, downloading, storing and splitting them."""
