import gc

import keras
import pytest


def pytest_collection_finish():
    """Going through the libraries' objects again and again takes a tenth of the run."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")
