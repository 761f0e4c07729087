# fmt: off  # SHIM
# isort: off  # SHIM
from vitpe.analysis.statistics import center_similarity_map as centre_map  # noqa: F401  # SHIM
from vitpe.analysis.statistics import neighbor_similarity as neighbour_similarity  # noqa: F401  # SHIM
