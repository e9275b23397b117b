"""Slide jobs: their records, their tables, uploading, scanning and viewing."""
