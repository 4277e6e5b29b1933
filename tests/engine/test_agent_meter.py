"""What Claude Code and Codex cost on a key, and how a budget holds for them."""

import asyncio

import pytest

import soba
from support import claude_code, codex
from support.budget import Allowance
from support.script import Turn

pytestmark = pytest.mark.slow


@pytest.fixture(params=[claude_code, codex], ids=["claude-code", "codex"])
def agent(request, monkeypatch):
    with request.param.Harness(monkeypatch) as harness:
        yield harness


def run(allowance, agent, settings=None, **options):
    overrides = {"runtime": agent.runtime, **(settings or {})}
    return asyncio.run(allowance.run(overrides, "word " * 3000, **options))[-1].result


def test_an_agent_is_charged_for_a_cancelled_request_but_not_an_unsent_one(agent):
    agent.play(Turn("Done.", input_tokens=100_000), Turn("Partly", ending="hang"))
    allowance = Allowance(50)
    first = run(allowance, agent, cancel_at="usage")
    assert (first.usage.input_tokens, first.cost_estimated) == (100_000, False)
    second = run(allowance, agent, cancel_at="text_delta")
    assert 0.005 < second.cost < 0.1 and second.cost_estimated
    assert allowance.on_disk == pytest.approx(first.cost + second.cost)


def test_a_cancelled_run_with_no_budget_is_not_free(agent):
    async def cancelled():
        async with soba.open_session(overrides={"runtime": agent.runtime}) as session:
            return await session.run(
                "word " * 3000, on_event=lambda e: e.type == "text_delta" and session.cancel()
            )

    agent.play(Turn("Partly", ending="hang"))
    result = asyncio.run(cancelled())
    assert result.status == "cancelled" and result.cost > 0.005 and result.cost_estimated


def test_an_agent_does_not_start_on_a_budget_that_cannot_pay_for_a_request(agent):
    result = run(Allowance(0.01), agent)
    assert (result.status, result.error.code, result.cost) == ("limit", "budget", 0)
    assert not agent.server.requests


def test_parallel_agents_share_what_is_left(agent):
    async def three():
        return await asyncio.gather(*(allowance.run({"runtime": agent.runtime}) for _ in range(3)))

    agent.server.otherwise = Turn("Done.", input_tokens=20_000, output_tokens=5000)
    cost = run(Allowance(50), agent).cost
    allowance = Allowance(cost * 2.6)
    results = [events[-1].result for events in asyncio.run(three())]
    assert sorted(result.status for result in results) == ["completed", "limit", "limit"]
    assert allowance.on_disk == pytest.approx(cost * 2)


def test_an_agent_stops_before_a_turn_that_the_budget_cannot_pay_for(agent):
    agent.play(Turn(calls=[agent.shell("true")], input_tokens=100_000), Turn(ending="hang"))
    allowance = Allowance(0.5)
    result = run(allowance, agent, {"permissions": "full"})
    assert (result.status, result.error.code) == ("limit", "budget")
    assert allowance.on_disk == pytest.approx(result.cost)


def long_reply(body):
    return Turn("Long", input_tokens=1000, output_tokens=body["max_tokens"], ending="length")


def test_claude_code_continues_a_long_reply_only_within_the_budget(monkeypatch):
    with claude_code.Harness(monkeypatch) as agent:
        agent.server.otherwise = long_reply
        allowance = Allowance(0.4)
        result = run(allowance, agent)
    assert (result.status, result.error.code) == ("limit", "budget")
    assert "cut off" in result.error.message
    assert 0.2 < allowance.on_disk == pytest.approx(result.cost) and result.cost <= 0.4


def test_claude_code_itself_stops_at_the_limit_on_cost(monkeypatch):
    with claude_code.Harness(monkeypatch) as agent:
        agent.server.otherwise = long_reply
        result = run(Allowance(50), agent, {"maxCost": 0.1})
    assert (result.status, result.error.code) == ("limit", "max_cost")
    assert [body["max_tokens"] for body in agent.server.requests] == [32_000]
