"""Classify H&E histopathology tiles with ensembles of CNNs."""

import os

# ONNX Runtime reads this once, when it is first imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
