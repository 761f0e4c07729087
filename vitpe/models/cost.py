# fmt: off  # SHIM
# isort: off  # SHIM
from vitpe.models.vit import forward_flops as forward_flops  # SHIM
from vitpe.models.vit import relative_cost as relative_cost  # SHIM
