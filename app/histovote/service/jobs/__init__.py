"""Work that outlasts a request: scanning slides, and retraining a model from corrections.

Its records are in the workspace's `database`. Routes, in any process, read and change them. The `runner`, in one
process, finds the work that is queued and does it.
"""
