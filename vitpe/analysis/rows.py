# fmt: off  # SHIM
# isort: off  # SHIM
from vitpe.analysis.statistics import root_mean_square as root_mean_square  # SHIM
