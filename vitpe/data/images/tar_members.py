from vitpe.data.storage import TarMembers as TarMembers  # noqa: F401, E402  # SHIM
