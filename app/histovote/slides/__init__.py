"""Whole slides: finding tissue, classifying it for QuPath and WSInfer's tools, and cutting training tiles."""

from histovote.slides.cohort.run import Cohort, SlideResult, scan_slides
from histovote.slides.outputs.summary import Summary
from histovote.slides.training_tiles.cut import CutResult, cut_tiles

__all__ = ["Cohort", "CutResult", "SlideResult", "Summary", "cut_tiles", "scan_slides"]
