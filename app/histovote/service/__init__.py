"""The HTTP service.

A request passes `gateway` and reaches a module of `routes`. That has `uploads` read it within the bounds of
`admission`, and `service` classify it: `residents` lends the model, and `batcher` runs it.
"""
