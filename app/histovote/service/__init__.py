"""The HTTP service.

A request passes `middleware` and reaches a module of `routes`. There `uploads` reads its body within the limits of
`admission`, `model_cache` gives the model, and `service` sends the images through the pipeline.
"""
