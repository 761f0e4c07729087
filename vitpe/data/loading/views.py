from vitpe.data.eval_batches import EvalTransform as EvalTransform  # noqa: F401, E402  # SHIM
from vitpe.data.eval_batches import EvalBatch as ViewBatch  # noqa: F401, E402  # SHIM
from vitpe.data.eval_batches import EvalBatches as ViewBatches  # noqa: F401, E402  # SHIM
from vitpe.data.eval_batches import read_batches as read_batches  # noqa: F401, E402  # SHIM
from vitpe.data.eval_batches import read_all_images as read_view  # noqa: F401, E402  # SHIM
from vitpe.data.eval_batches import copy_from_shared_memory as unshared  # noqa: F401, E402  # SHIM
