# fmt: off  # SHIM
# isort: off  # SHIM
from vitpe.checkpoints.native import index_onnx_weights as locate_weights  # noqa: F401  # SHIM
