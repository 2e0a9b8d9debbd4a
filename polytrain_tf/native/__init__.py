"""A user's own Keras model or `tf.Module`."""
