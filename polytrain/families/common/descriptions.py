from polytrain.families.common.settings import description as description  # MOVED
