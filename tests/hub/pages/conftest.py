"""The pages are tested on SQLite, except where a test asks for `storage` on each database."""

import pytest

from support.hub import Machine


@pytest.fixture
def storage(request):
    if getattr(request, "param", "sqlite") == "sqlite":
        return {}
    postgres, nats = request.getfixturevalue("cluster")
    return {"database": postgres.database(), "nats": nats.url}


@pytest.fixture
def app(hub):
    return hub.app()


@pytest.fixture
def asking_machine(tmp_path):
    with Machine(tmp_path / "machine", permissions="ask") as party:
        yield party
