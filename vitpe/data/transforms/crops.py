from vitpe.data.augment import draw_crop_boxes as draw_boxes  # noqa: F401, E402  # SHIM
