from vitpe.data.workers import WORKERS_ARE_FORKED as WORKERS_ARE_FORKED  # noqa: F401, E402  # SHIM
from vitpe.data.workers import default_workers as default_workers  # noqa: F401, E402  # SHIM
from vitpe.data.workers import load_batches as load_batches  # noqa: F401, E402  # SHIM
