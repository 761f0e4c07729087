from vitpe.data.storage import ArrowRows as ArrowRows  # noqa: F401, E402  # SHIM
