"""ONNX classifiers made elsewhere, wrapped to have the input and outputs of every member."""
