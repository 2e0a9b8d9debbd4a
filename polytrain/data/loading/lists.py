from polytrain.data.loading.source import ModelProbe as Trial  # noqa: F401  # MOVED
