"""Adapting a published model with a few labelled tiles: `train --from`, and training from corrections."""
