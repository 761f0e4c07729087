# fmt: off  # SHIM
# isort: off  # SHIM
from vitpe.analysis.plots import small_multiples as small_multiples  # SHIM
from vitpe.analysis.plots import structure_plots as structure_plots  # SHIM
