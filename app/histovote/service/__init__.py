"""The HTTP service.

A request passes `gateway`, a module of `routes`, `uploads` (within `admission`), `residents` and `batcher`.
"""
