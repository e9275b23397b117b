"""ONNX classifiers made elsewhere, wrapped to the contract that every member keeps."""
