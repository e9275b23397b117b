"""Quantising a graph to 8-bit integers.

ONNX Runtime's own quantiser moves a MobileNet's answers too far for it to be served in int8 (benchmarks.int8).
"""
