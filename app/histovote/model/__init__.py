"""One loaded ensemble: its card, its ONNX sessions, fusion and trust."""
