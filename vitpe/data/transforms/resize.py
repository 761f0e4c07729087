from vitpe.data.resize import crop_batch as crop_batch  # noqa: F401, E402  # SHIM
from vitpe.data.resize import resize_batch as resize_batch  # noqa: F401, E402  # SHIM
from vitpe.data.resize import resized_crop as resized_crop  # noqa: F401, E402  # SHIM
