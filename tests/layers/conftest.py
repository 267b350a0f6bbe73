import pytest

import kseq


@pytest.fixture(autouse=True)
def path(request):
    """The plain loop, which needs no compiling, unless the test asks for `default_path`."""
    with kseq.use_path("auto" if "default_path" in request.fixturenames else "plain"):
        yield


@pytest.fixture
def default_path():
    pass
