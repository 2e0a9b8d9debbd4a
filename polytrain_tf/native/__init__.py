"""A user's own Keras model or `tf.Module`."""

from polytrain_tf.native.keras import KerasOnTensorFlow as KerasOnTensorFlow  # MOVED
from polytrain_tf.native.modules import ModuleModel as ModuleModel  # MOVED
