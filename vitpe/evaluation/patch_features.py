# fmt: off  # SHIM
# isort: off  # SHIM
from vitpe.evaluation.inference import coarser_grid as shared_grid  # noqa: F401, E402, E501, RUF100  # SHIM
from vitpe.evaluation.inference import is_for_patch_features as is_for_patches  # noqa: F401, E402, E501, RUF100  # SHIM
from vitpe.evaluation.inference import pool_to_grid as on_grid  # noqa: F401, E402, E501, RUF100  # SHIM
from vitpe.evaluation.inference import tokens_to_feature_map as as_map  # noqa: F401, E402, E501, RUF100  # SHIM
from vitpe.evaluation.metrics import patch_agreement as patch_agreement  # noqa: F401, E402, E501, RUF100  # SHIM
