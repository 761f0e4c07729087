from vitpe.data.cache import cache_on_disk as cached  # noqa: F401, E402  # SHIM
