# fmt: off  # SHIM
# isort: off  # SHIM
from vitpe.evaluation.evaluate import DEFAULT_SWEEP_SCALES as HALF_TO_TWICE  # noqa: F401, E402, E501, RUF100  # SHIM
from vitpe.evaluation.evaluate import score_models as score  # noqa: F401, E402, E501, RUF100  # SHIM
