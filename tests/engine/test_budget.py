"""Every request under Soba's loop reserves its cost first, and is charged what the run reports."""

import asyncio
import base64
import json

import pytest

import soba as api
from support import chat, messages, ollama_chat, responses
from support.budget import Allowance
from support.command import cli, configure, defining, notices, of_type
from support.script import PIXEL, Fail, Raw, Turn, call
from support.server import ModelServer
from support.subagents import task

PRICING = {"input": 1, "output": 100}
every_wire = pytest.mark.parametrize(
    "server", [chat, responses, messages, ollama_chat], indirect=True, ids=lambda wire: wire.ADAPTER
)


@pytest.fixture
def server(request, brisk):
    with ModelServer(getattr(request, "param", chat)) as running:
        running.routes |= ollama_chat.routes(scripted=["completion", "tools"])
        yield running


def paid(server, model=None, **settings):
    provider = server.provider(**{"pricing": PRICING, "maxOutput": 8000, **(model or {})})
    return defining(provider | {"costClass": "own-key"}, **settings)


def run(allowance, server, *script, settings=None, **options):
    server.play(*script)
    events = asyncio.run(allowance.run(settings or paid(server), **options))
    result = events[-1].result
    assert not allowance.ledger.held
    assert allowance.ledger.spent == pytest.approx(result.cost)
    return result, events


def without_usage(text="", **fields):
    return Raw([chat.delta(content=text, **fields), chat.delta("stop"), "data: [DONE]\n\n"])


@every_wire
def test_a_small_budget_lowers_the_limit_and_a_reply_that_reaches_it_ends_the_run(server):
    def longest(body):
        held.append(allowance.on_disk)
        return Turn("Half", output_tokens=server.wire.output_limit(body), ending="length")

    allowance, held = Allowance(0.1), []
    result, _ = run(allowance, server, longest)
    limit = server.wire.output_limit(server.last)
    assert (result.status, result.error.code, result.text) == ("limit", "budget", "Half")
    assert f"cut off at {limit} tokens" in result.error.message
    assert 0.0998 < result.cost <= 0.1 and 0.0998 < held[0] <= 0.1


def test_an_ample_budget_changes_no_request(server):
    result, _ = run(Allowance(5), server, Turn("Half", ending="length"))
    assert (server.last["max_tokens"], result.error.code) == (8000, "output_limit")


def test_calls_that_the_budget_cut_off_get_results_and_never_run(server, workspace):
    cut = Turn(calls=[call("write", path="x", content="x")], ending="length")
    result, events = run(Allowance(0.1), server, cut)
    assert (result.error.code, len(server.requests)) == ("budget", 1)
    assert len(of_type(events, "tool_finished")) == 1 and not (workspace / "x").exists()


def test_nothing_is_sent_that_the_budget_cannot_pay_for(server):
    result, _ = run(Allowance(0.02), server, prompt="word " * 20_000)
    assert (result.status, result.error.code, result.cost) == ("limit", "budget", 0)
    assert not server.requests


def test_each_retry_reserves_anew_and_only_a_refused_one_is_free(server):
    script = Fail(500, "Down"), Turn("word" * 300, ending="cut"), "Whole."
    result, events = run(Allowance(0.1), server, *script)
    first, second, third = (body["max_tokens"] for body in server.requests)
    assert first == second > third + 400
    assert [event.estimated for event in of_type(events, "usage")] == [True, False]
    assert (result.status, result.cost_estimated) == ("completed", True)


def test_a_retry_waits_for_the_step_before_it(server):
    async def before_step():
        sent_by_then.add(len(server.requests))

    sent_by_then = set()
    run(Allowance(5), server, Fail(500, "Down"), "Whole.", before_step=before_step)
    assert sent_by_then == {0, 1}


def test_a_child_run_spends_from_the_same_budget(server):
    script = task(), Turn("Child.", output_tokens=500), "Done."
    result, _ = run(Allowance(0.1), server, *script)
    first, child, last = (body["max_tokens"] for body in server.requests)
    assert result.text == "Done." and first > last + 500 and child > last + 500


@pytest.mark.parametrize("server", [messages], indirect=True)
def test_a_reasoning_budget_stays_under_the_lowered_limit(server):
    settings = paid(server, {"reasoning": {"control": "budget"}}, reasoning=4000)
    result, events = run(Allowance(0.3), server, Turn("Hi.", output_tokens=0), settings=settings)
    assert result.status == "completed" and len(notices(events, "reasoning")) == 1
    assert server.last["thinking"]["budget_tokens"] == server.last["max_tokens"] - 1024 < 2000
    events = asyncio.run(Allowance(0.2).run(settings))
    assert (events[-1].result.error.code, len(server.requests)) == ("budget", 1)


def test_an_image_is_not_reserved_by_its_bytes(server, workspace):
    (workspace / "a.png").write_bytes(base64.b64decode(PIXEL) + bytes(900_000))
    result, _ = run(Allowance(0.1), server, call("read", path="a.png"), "Seen.")
    assert result.text == "Seen." and len(server.completions[-1].raw) > 10**6


@pytest.mark.parametrize("ending", ["whole", "length"])
def test_the_notes_of_a_compaction_are_reserved_too(server, ending):
    async def compact():
        async with allowance.open(paid(server)) as session:
            for _ in range(2):
                await session.run("Go")
            return await session.compact(events.append), session.cost

    allowance, events = Allowance(0.2), []
    server.play("word " * 3000, "word " * 3000, Turn("Notes.", ending=ending))
    result, total = asyncio.run(compact())
    assert server.last["max_tokens"] < 2000 and allowance.on_disk == pytest.approx(total)
    compacted = bool(of_type(events, "compaction_finished"))
    expected = ("completed", True) if ending == "whole" else ("limit", False)
    assert (result.status, compacted) == expected


@every_wire
def test_a_cancelled_request_is_charged_by_estimate(server):
    hang = Turn("Partly", ending="hang")
    result, events = run(Allowance(5), server, hang, cancel_at="text_delta")
    (usage,) = of_type(events, "usage")
    assert (result.status, result.cost_estimated, usage.estimated) == ("cancelled", True, True)
    assert 0 < result.cost - len(server.completions[0].raw) // 3 / 1e6 < 0.002


@pytest.mark.parametrize("server", [chat, responses, messages], indirect=True)
def test_the_arguments_of_a_broken_call_count_as_output(server):
    broken = Turn(calls=[call("write", path="x", content="x" * 1200)], ending="cut")
    _, events = run(Allowance(5), server, broken, "Done.")
    assert of_type(events, "usage")[0].usage.output_tokens >= 300


def test_a_reply_with_no_usage_is_estimated_and_still_ends_a_run_with_a_limit_on_cost(server):
    calls = [{"index": 0, "id": "a", "function": {"name": "read", "arguments": "{}"}}]
    settings = paid(server, maxCost=1)
    result, _ = run(Allowance(5), server, without_usage(tool_calls=calls), settings=settings)
    assert result.error.code == "max_cost" and "reports no usage" in result.error.message
    assert result.cost > 0 and result.cost_estimated


@pytest.mark.parametrize(
    ("pricing", "expected"),
    [(PRICING, "estimated"), (None, "unknown"), ({"input": 0, "output": 0}, "free")],
)
def test_a_cancelled_run_with_no_budget_is_free_only_if_its_model_is(server, pricing, expected):
    async def cancelled():
        async with api.open_session(overrides=paid(server, {"pricing": pricing})) as session:
            result = await session.run(
                "Go", on_event=lambda e: e.type == "text_delta" and session.cancel()
            )
            assert session.status().cost_estimated == result.cost_estimated
            return result

    server.play(Turn("Partly", ending="hang"))
    result = asyncio.run(cancelled())
    assert {None: "unknown", 0: "free"}.get(result.cost, "estimated") == expected
    assert result.cost_estimated == (expected == "estimated")


@pytest.mark.slow
def test_the_terminal_and_the_records_mark_an_estimate(server):
    configure(**paid(server))
    server.play(Turn("Half", ending="cut"), "Hi.", "Hi.")
    assert "(estimated)" in cli("task").stderr
    assert "(estimated)" not in cli("task").stderr
    assert cli("runs").stdout.count("(estimated)") == 1
    listed = json.loads(cli("runs", "--json").stdout)
    assert sorted(one["cost_estimated"] for one in listed) == [False, True]
