from polytrain.data.formats.annotation_files import has_ade20k_objects as has_ade20k_objects  # MOVED
