# fmt: off  # SHIM
# isort: off  # SHIM
from vitpe.checkpoints.native import read_run_scores as scores_of_a_run  # noqa: F401  # SHIM
from vitpe.checkpoints.native import scores_from_results as scores_in  # noqa: F401  # SHIM
from vitpe.checkpoints.native import scores_from_text as own_score  # noqa: F401  # SHIM
