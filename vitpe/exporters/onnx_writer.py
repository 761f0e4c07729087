from vitpe.exporters.onnx import ONNX_FILE as FILE  # noqa: F401  # SHIM
