import gc

import keras
import pytest


def pytest_collection_finish():
    """Tracing makes many small objects, and each full collection goes through all of the libraries'."""
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")
