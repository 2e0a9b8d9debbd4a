from polytrain.data.loading.device_tensors import as_numpy as as_numpy  # MOVED
