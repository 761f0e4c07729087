# fmt: off  # SHIM
# isort: off  # SHIM
from vitpe.evaluation.recommend import CommandContext as Context  # noqa: F401, E402, E501, RUF100  # SHIM
