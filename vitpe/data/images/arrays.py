from vitpe.data.storage import ImageArray as ImageArray  # noqa: F401, E402  # SHIM
