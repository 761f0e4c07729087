from vitpe.data.holdout import draw_holdout as draw_holdout  # noqa: F401, E402  # SHIM
