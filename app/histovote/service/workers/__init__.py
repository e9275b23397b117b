"""Serving from several processes, since one Python process can't decode tiles and write answers as fast as a GPU.

The main process (`supervisor`) accepts connections, and loads and runs every network, so there is one copy of each.
A `worker` does the rest of a request. It holds each model without its networks (`models`), and sends batches of tiles
to the main process (`engines`). All else that the two say to each other goes through a `channel`.
"""
