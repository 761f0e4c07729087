from vitpe.data.classes import UnknownClassOrder as UnknownClassOrder  # noqa: F401, E402  # SHIM
from vitpe.data.classes import are_output_indices as are_output_numbers  # noqa: F401, E402  # SHIM
from vitpe.data.classes import match_classes_to_outputs as head_outputs  # noqa: F401, E402  # SHIM
from vitpe.data.classes import is_unnamed as is_unnamed  # noqa: F401, E402  # SHIM
from vitpe.data.classes import head_names_for_training as name_head  # noqa: F401, E402  # SHIM
from vitpe.data.classes import head_matches_classes as names_every_class  # noqa: F401, E402  # SHIM
from vitpe.data.classes import placeholder_names as unnamed  # noqa: F401, E402  # SHIM
