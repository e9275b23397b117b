"""Work that outlasts a request: scanning slides, and retraining a model from corrections.

All of its state is in the `workspace`. Routes, in any process, only read and change files there. The `runner`, in the
main process, finds the work that is queued and does it.
"""
