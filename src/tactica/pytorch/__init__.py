"""The way in from PyTorch, through its ONNX exporter. PyTorch is imported only here."""

from tactica.errors import Error

try:
    import onnxscript  # noqa: F401
    import torch  # noqa: F401
except ImportError as error:
    raise Error(
        f"compiling a module needs PyTorch and onnxscript ({error}). Install tactica's `torch` extra."
    ) from None
