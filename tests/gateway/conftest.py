import pytest

from support.endpoint import running_endpoint


@pytest.fixture
def endpoint(tmp_path):
    with running_endpoint(tmp_path) as running:
        yield running
