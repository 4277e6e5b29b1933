import pytest

from support.website import Website


@pytest.fixture
def site():
    with Website() as running:
        yield running


@pytest.fixture
def get(soba, site):
    """Serve each reply from an allowed host, and return what `web_fetch` makes of them."""

    def get(*replies):
        site.pages |= {f"/{number}": reply for number, reply in enumerate(replies)}
        calls = [site.fetch(f"/{number}") for number in range(len(replies))]
        results = soba.use(calls, overrides=site.allowed)
        return [result.replace(site.origin, "SITE") for result in results]

    return get
