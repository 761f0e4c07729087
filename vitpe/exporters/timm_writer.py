# fmt: off  # SHIM
# isort: off  # SHIM
from vitpe.exporters.timm import TIMM_FILES as FILES  # noqa: F401  # SHIM
from vitpe.exporters.timm import check_timm_support as require_exportable  # noqa: F401  # SHIM
