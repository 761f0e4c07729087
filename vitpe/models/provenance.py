# fmt: off  # SHIM
# isort: off  # SHIM
from vitpe.models.spec import Provenance as Provenance  # SHIM
from vitpe.models.spec import RecordedScore as Score  # noqa: F401  # SHIM
