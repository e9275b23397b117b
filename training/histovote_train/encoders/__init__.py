"""Converts a network that was published elsewhere into an encoder. Only `pytorch/` needs the `encoders` extra."""
