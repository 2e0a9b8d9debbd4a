from polytrain.native.weights import LoadReport as LoadReport  # MOVED
