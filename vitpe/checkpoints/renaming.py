# fmt: off  # SHIM
# isort: off  # SHIM
from vitpe.checkpoints.convert import rename_keys as rename  # noqa: F401  # SHIM
