from vitpe.data.decode import IMAGE_EXTENSIONS as EXTENSIONS  # noqa: F401, E402  # SHIM
from vitpe.data.decode import UnreadableImage as UnreadableImage  # noqa: F401, E402  # SHIM
from vitpe.data.decode import decode_image as decode  # noqa: F401, E402  # SHIM
from vitpe.data.decode import decode_array as decode_array  # noqa: F401, E402  # SHIM
