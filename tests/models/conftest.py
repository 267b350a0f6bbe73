import pytest

import kseq


@pytest.fixture(autouse=True)
def plain_path():
    """These tests are about the models, and compiling a kernel for each would take most of their time."""
    with kseq.use_path("plain"):
        yield
