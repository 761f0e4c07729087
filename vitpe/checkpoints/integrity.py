# fmt: off  # SHIM
# isort: off  # SHIM
from vitpe.checkpoints.weights_file import require_intact as require_intact  # SHIM
from vitpe.checkpoints.weights_file import serialize_with_checksum as checked_safetensors  # noqa: F401  # SHIM
