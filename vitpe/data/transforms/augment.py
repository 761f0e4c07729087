from vitpe.data.augment import apply_augmentation as apply_draws  # noqa: F401, E402  # SHIM
from vitpe.data.augment import draw_augmentation as draw_augmentation  # noqa: F401, E402  # SHIM
