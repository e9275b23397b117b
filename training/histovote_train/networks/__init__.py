"""Backbones with ImageNet weights, and the classifiers built on them. Keras only, so any backend runs them."""
