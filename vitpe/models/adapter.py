# fmt: off  # SHIM
# isort: off  # SHIM
from vitpe.models.adapters import count_attention_heads as attention_heads  # noqa: F401  # SHIM
