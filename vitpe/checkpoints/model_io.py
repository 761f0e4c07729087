# fmt: off  # SHIM
# isort: off  # SHIM
from vitpe.checkpoints.native import extra_spec_fields as describe_io  # noqa: F401  # SHIM
