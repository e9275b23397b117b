"""Slide models: one answer for a slide or a patient, from its tiles' features."""
