# fmt: off  # SHIM
# isort: off  # SHIM
from vitpe.checkpoints.folder import read_folder_tensors as read_folder_tensors  # SHIM
from vitpe.checkpoints.folder import read_json as read_json  # SHIM
from vitpe.checkpoints.weights_file import read_weights_file as read_weights_file  # SHIM
