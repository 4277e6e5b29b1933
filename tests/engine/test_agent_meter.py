"""A budget pays, by estimate, for exactly the requests that were sent and never reported."""

import asyncio

import pytest

from soba.config.loader import load
from soba.session.local import open_local
from soba.session.options import SessionOptions
from support import claude_code, codex
from support.script import Turn


@pytest.mark.parametrize("module", [claude_code, codex], ids=["claude-code", "codex"])
@pytest.mark.slow
def test_an_agent_is_charged_for_a_cancelled_request_but_not_an_unsent_one(module, monkeypatch):
    async def charges(agent, stop_at):
        estimates = []

        def listen(event):
            if event.type == stop_at:
                session.stop_at_limit("budget", "The budget is spent.")

        config = load(overrides={"runtime": agent.runtime})
        async with open_local(config, SessionOptions(charge_estimate=estimates.append)) as session:
            await session.run("word " * 3000, listen)
        return estimates

    with module.Harness(monkeypatch) as agent:
        agent.play(Turn("Done.", input_tokens=100_000), Turn("Partly", ending="hang"))
        assert asyncio.run(charges(agent, "usage")) == []
        (estimate,) = asyncio.run(charges(agent, "text_delta"))
    assert 0.005 < estimate < 0.1
