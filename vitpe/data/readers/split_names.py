from vitpe.data.readers.split_detection import split_role as role  # noqa: F401  # SHIM
