"""Whole slides: finding tissue, classifying it for QuPath and WSInfer's tools, and cutting training tiles."""

from histovote.slides.cohort import SlideResult, scan_slides
from histovote.slides.cutting import CutResult, cut_tiles
from histovote.slides.summary import Summary

__all__ = ["CutResult", "SlideResult", "Summary", "cut_tiles", "scan_slides"]
