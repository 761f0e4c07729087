from vitpe.data.value_range import require_decodable as require_decodable  # noqa: F401, E402  # SHIM
from vitpe.data.value_range import require_unclipped as require_unclipped  # noqa: F401, E402  # SHIM
from vitpe.data.value_range import warn_about_values as value_warnings  # noqa: F401, E402  # SHIM
from vitpe.data.value_range import with_value_range as with_value_range  # noqa: F401, E402  # SHIM
