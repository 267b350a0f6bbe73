"""Turns a Keras model into a frozen TensorFlow graph, with the loop over time that a format wants."""
