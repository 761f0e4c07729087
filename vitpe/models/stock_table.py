# fmt: off  # SHIM
# isort: off  # SHIM
from vitpe.models.backbone import PosEmbedTable as Table  # noqa: F401  # SHIM
from vitpe.models.backbone import get_pos_embed_parameter as table_parameter  # noqa: F401  # SHIM
from vitpe.models.backbone import get_pos_embed_table as stock_table  # noqa: F401  # SHIM
from vitpe.models.backbone import prefix_row_names as row_owners  # noqa: F401  # SHIM
from vitpe.models.backbone import timm_model_name as name_of  # noqa: F401  # SHIM
