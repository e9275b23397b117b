"""From a trained Keras network to the ONNX graphs that are served."""

from histovote_train.export.member import export_member

__all__ = ["export_member"]
