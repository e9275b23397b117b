"""Serving from several processes, since one Python process can't decode tiles and write answers as fast as a GPU.

The main process is a whole service, which passes connections on to its workers (`supervisor`). A `worker` holds each
model without its networks, and sends batches of tiles to the main process (`engines`), so there is one copy of each
network. All else that the two say to each other goes through a `channel`.
"""
