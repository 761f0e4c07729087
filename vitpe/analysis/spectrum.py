# fmt: off  # SHIM
# isort: off  # SHIM
from vitpe.analysis.statistics import principal_components as principal_components  # SHIM
