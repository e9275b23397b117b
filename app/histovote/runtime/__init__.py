"""Running ONNX graphs: the engines for the CPU and CUDA, the threads, and batching."""
