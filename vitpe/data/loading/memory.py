from vitpe.data.cache import ImageCache as ImageCache  # noqa: F401, E402  # SHIM
from vitpe.data.cache import cache_bytes as cache_bytes  # noqa: F401, E402  # SHIM
from vitpe.data.cache import preload_split as keep_in_memory  # noqa: F401, E402  # SHIM
from vitpe.data.cache import preload_bytes as preload_bytes  # noqa: F401, E402  # SHIM
