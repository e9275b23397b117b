"""Embeddings of tiles and slides, in memory and in HDF5 files."""
