"""A user's own torch or Keras model: its weights, modes, freezing and buffers."""
