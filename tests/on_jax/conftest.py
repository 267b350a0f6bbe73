import keras

# test_backend.py runs these in a process of their own.
collect_ignore = ["test_backend.py" if keras.backend.backend() == "jax" else "inside"]
