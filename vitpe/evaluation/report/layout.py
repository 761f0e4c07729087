# fmt: off  # SHIM
# isort: off  # SHIM
from vitpe.evaluation.report.summary import describe_images as scope  # noqa: F401, E402, E501, RUF100  # SHIM
from vitpe.evaluation.report.summary import describe_metric as measure  # noqa: F401, E402, E501, RUF100  # SHIM
from vitpe.evaluation.report.summary import format_difference as difference  # noqa: F401, E402, E501, RUF100  # SHIM
from vitpe.evaluation.report.summary import format_settings as settings  # noqa: F401, E402, E501, RUF100  # SHIM
from vitpe.evaluation.report.summary import group_into_series as series  # noqa: F401, E402, E501, RUF100  # SHIM
from vitpe.evaluation.results import list_sizes as sizes  # noqa: F401, E402, E501, RUF100  # SHIM
