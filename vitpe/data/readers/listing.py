from vitpe.data.readers.folders import list_images as list_images  # SHIM
