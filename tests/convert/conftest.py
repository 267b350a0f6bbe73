import pytest

import kseq


@pytest.fixture
def plain_loop():
    with kseq.use_path("plain"):
        yield
