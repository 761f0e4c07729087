# fmt: off  # SHIM
# isort: off  # SHIM
from vitpe.checkpoints.transformers import VISION_TYPES as VISION_TYPES  # SHIM
