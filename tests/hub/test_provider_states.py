"""The state that a provider's probes and requests add up to, and when it is probed."""

import asyncio
import contextlib

import pytest

from soba.config.loader import load
from soba.hub import health, provider_records
from soba.hub.database import Database
from soba.hub.hosted_offers import HostedOffers
from soba.hub.provider_records import Probe, ProbeRound, RequestOutcome
from soba.hub.state import Hub, HubOptions
from support.script import Fail

PROBES = ("good", "unconfirmed", "silent", "withheld")


@pytest.fixture
def database(tmp_path):
    with contextlib.closing(Database(str(tmp_path / "hub.db"))) as opened:
        yield opened


@pytest.mark.parametrize(
    ("history", "state", "reason"),
    [
        ("unconfirmed", "unconfirmed", "unconfirmed"),
        ("unconfirmed completed unconfirmed", "working", ""),
        ("unconfirmed auth unconfirmed", "failing", "refused the hub's key"),
        ("good quota good", "failing", "credit"),
        ("good quota later good good", "unconfirmed", "last request failed"),
        ("good quota later good completed", "working", ""),
        ("good quota later good server", "failing", "server error"),
        ("good quota later good silent", "failing", "silent"),
        ("good connection good", "working", ""),
        ("good completed silent", "failing", "silent"),
        ("good connection silent later silent", "failing", "could not be reached"),
        ("good connection silent later silent good", "working", ""),
        ("good auth withheld later withheld good", "working", ""),
    ],
)
def test_the_state_after_probes_and_requests(database, history, state, reason):
    now = 0
    with database.engine.begin() as db:
        for step in history.split():
            now += 300 if step == "later" else 1
            if step in PROBES:
                provider_records.update(db, {}, ProbeRound({"house": Probe(step, step)}, now))
            elif step != "later":
                provider_records.update(db, {"house": RequestOutcome(step, now)}, None)
        (found,) = health.provider_states(db)
    assert found.state == state and reason in found.reason and bool(reason) == bool(found.reason)


def test_one_providers_long_trouble_does_not_delay_anothers_probes(database, server, tmp_path):
    house = server.provider("house", pricing={"input": 1, "output": 1})
    unpriced = server.provider("vague") | {"costClass": "own-key"}
    config = load(tmp_path, overrides={"registry": {"customProviders": [house, unpriced]}})

    async def scenario():
        offers, delays = HostedOffers(Hub(database, config, HubOptions(url=""))), []
        for number in range(6):
            if number == 4:
                server.routes["/v1/models"] = Fail(401, "Who are you?")
            await offers.refresh()
            delays.append(offers.refresh_delay)
        return delays

    assert asyncio.run(scenario()) == [1, 2, 4, 8, 1, 2]
