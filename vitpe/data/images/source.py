from vitpe.data.storage import ImageSource as ImageSource  # noqa: F401, E402  # SHIM
from vitpe.data.storage import fingerprint_files as fingerprint_of  # noqa: F401, E402  # SHIM
