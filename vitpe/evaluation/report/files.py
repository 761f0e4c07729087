# fmt: off  # SHIM
# isort: off  # SHIM
from vitpe.evaluation.report.results import RESULT_FILES as FILES  # noqa: F401, E402, E501, RUF100  # SHIM
from vitpe.report.text import write_csv as write_csv  # noqa: F401, E402, E501, RUF100  # SHIM
