from vitpe.data.classes import ClassNames as Names  # noqa: F401, E402  # SHIM
from vitpe.data.classes import resolve_class_names as name_outputs  # noqa: F401, E402  # SHIM
