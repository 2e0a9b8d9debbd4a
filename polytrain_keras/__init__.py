"""What both adapters know of Keras."""
