"""A hub with one priced provider, `house`, and a machine to pair with it."""

import pytest

from support.hub import Hub, Machine


@pytest.fixture
def hub(tmp_path, storage, server):
    with Hub(tmp_path / "hub", **storage) as party:
        hosted = server.provider("house", pricing={"input": 1, "output": 1})
        party.configure(registry={"customProviders": [hosted]})
        yield party.start()


@pytest.fixture
def machine(tmp_path):
    with Machine(tmp_path / "machine") as party:
        yield party
