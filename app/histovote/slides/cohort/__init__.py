"""Scanning many slides into one folder, with tables by slide, annotation and patient."""
