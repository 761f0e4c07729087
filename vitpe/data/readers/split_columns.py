from vitpe.data.readers.split_detection import SplitError as SplitError  # SHIM
