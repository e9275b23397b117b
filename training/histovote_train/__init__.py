"""Trains members with Keras, exports them to ONNX and publishes the ensemble. Needs the `train` extra."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
