from vitpe.data.storage import ImageFiles as ImageFiles  # noqa: F401, E402  # SHIM
