"""Writing a fitted model as an ONNX file, which runs without torch."""

from dkgp.serving.api import export

__all__ = ["export"]
