# fmt: off  # SHIM
# isort: off  # SHIM
from vitpe.analysis.statistics import patch_embedding_rms as patch_rms  # noqa: F401  # SHIM
