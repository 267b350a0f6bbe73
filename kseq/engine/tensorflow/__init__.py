"""TensorFlow's part of the engine."""
