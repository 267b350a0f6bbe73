"""Every use of a private name of Keras, TensorFlow or JAX, and every patch of them: one file for each."""
