"""Typed output, as one suite for Soba's own loop, the real Claude Code and the real Codex."""

import asyncio
import dataclasses
import json

import pydantic
import pytest

import soba
from support import claude_code, codex, hooks
from support.command import notices, of_type
from support.every_runtime import agent as agent
from support.every_runtime import also_acp
from support.script import call, check


class Invoice(pydantic.BaseModel):
    total: int
    note: str = "none"

    @pydantic.field_validator("total")
    @classmethod
    def is_even(cls, total):
        assert total % 2 == 0, "totals are even"
        return total


@dataclasses.dataclass
class Line:
    name: str


def answer(agent, **fields):
    """An answer through the runtime's own mechanism."""
    return (
        call("StructuredOutput", **fields) if agent.runtime == "claude-code" else json.dumps(fields)
    )


def options(agent, **overrides):
    return {"overrides": {"runtime": agent.runtime, "permissions": "full", **overrides}}


def native_schema(agent, number):
    body = agent.server.requests[number]
    if agent.runtime == "claude-code":
        tools = {tool["name"]: tool["input_schema"] for tool in body["tools"]}
        return tools.get("StructuredOutput")
    found = body.get("text", {}).get("format") or body.get("response_format", {}).get("json_schema")
    return found and found["schema"]


@pytest.mark.slow
def test_work_then_two_corrections_give_the_apps_type(agent, workspace):
    agent.play(
        agent.shell("echo made > made.txt"),
        answer(agent, total="many"),
        answer(agent, total=3),
        answer(agent, total=4, note=None),
    )
    events = []
    result = soba.run("Triage", output=Invoice, on_event=events.append, **options(agent))
    assert (result.status, result.output) == ("completed", Invoice(total=4)), result.error
    assert events[-1].result.output == result.output
    assert result.changed == ("made.txt",)
    assert len(of_type(events, "tool_started")) == 1
    sent = [json.dumps(body) for body in agent.server.requests]
    assert len(sent) == 4
    assert "JSON Schema" in sent[0]
    assert "$.total: 'many' is not of type 'integer'" in sent[2]
    assert "totals are even" in sent[3]
    assert list(native_schema(agent, 3)["properties"]) == ["total", "note"]
    assert len(notices(events, "invalid_output")) == 2


def test_a_third_bad_answer_fails_the_run(agent):
    agent.play("It is four.", answer(agent), '{"total": ', answer(agent, total=4))
    result = soba.run("Triage", output=Invoice, **options(agent))
    assert (result.status, result.error.code, result.output) == ("failed", "invalid_output", None)
    assert "not JSON" in result.error.message
    assert len(agent.server.requests) == 3


def test_each_run_of_a_session_has_its_own_type_or_none(agent):
    agent.play(
        answer(agent, final_output=[{"name": "tea"}]), '```json\n{"total": 2}\n```', "Just words."
    )

    async def converse():
        async with soba.open_session(**options(agent)) as session:
            return [await session.run("Go", output=kind) for kind in (list[Line], Invoice, None)]

    results = asyncio.run(converse())
    assert [one.output for one in results] == [[Line("tea")], Invoice(total=2), None]
    assert (results[2].status, results[2].text) == ("completed", "Just words.")
    assert len(agent.server.requests) == 3
    assert not native_schema(agent, 2)


def test_a_correction_is_a_turn_and_an_answer_in_the_last_turn_counts(agent):
    agent.play(answer(agent), answer(agent), answer(agent, total=2))
    limited = soba.run("Triage", output=Invoice, **options(agent, maxTurns=2))
    assert (limited.status, limited.error.code, limited.output) == ("limit", "max_turns", None)
    assert len(agent.server.requests) == 2
    assert soba.run("Triage", output=Invoice, **options(agent, maxTurns=1)).output.total == 2


@pytest.mark.slow
@also_acp
def test_the_output_is_the_answer_after_a_failed_check_and_a_stop_hook(agent):
    block_once = "test -e hooked || { touch hooked; echo 'Look again' >&2; exit 2; }"
    agent.play(
        answer(agent, total=2),
        answer(agent, total=4),
        agent.shell("touch ok"),
        answer(agent, total=6),
    )
    soba_options = options(agent, hooks={"Stop": [hooks.group(block_once)]})
    result = soba.run("Triage", output=Invoice, check="test -e ok", **soba_options)
    assert (result.output, result.verified) == (Invoice(total=6), True), result.error
    assert len(agent.server.requests) == 4


@also_acp
def test_the_output_is_the_answer_after_steering(agent):
    async def converse():
        async with soba.open_session(**options(agent)) as session:

            def steer_and_answer(body):
                session.steer("Add the tax")
                return answer(agent, total=2)

            agent.play(steer_and_answer, answer(agent, total=4))
            return await session.run("Triage", output=Invoice)

    assert asyncio.run(converse()).output == Invoice(total=4)
    assert "Add the tax" in json.dumps(agent.server.last)


def test_a_refused_schema_is_asked_for_in_words(agent):
    field = {"claude-code": "tools.9.custom.input_schema", "codex": "text.format"}
    refusal = f"Invalid {field.get(agent.runtime, 'response_format')}"
    agent.server.rules.append(lambda body: check(not native_schema(agent, -1), refusal))
    first = [] if agent.runtime in field else ["Four."]  # this server gets it only to correct
    agent.play(*first, '{"total": 4}')
    events = []
    result = soba.run("Triage", output=Invoice, on_event=events.append, **options(agent))
    assert result.output == Invoice(total=4), result.error
    assert native_schema(agent, -2) and not native_schema(agent, -1)
    assert "JSON Schema" in json.dumps(agent.server.last)
    assert len(notices(events, "output_format")) == 1


@pytest.mark.slow
def test_the_runtime_that_takes_over_is_asked_for_the_output(monkeypatch):
    with claude_code.Harness(monkeypatch) as first, codex.Harness(monkeypatch) as second:
        first.play(first.shell("true"), first.plan_limit())
        second.play('{"total": 4, "note": null}')
        result = soba.run(
            "Triage",
            output=Invoice,
            runtimes=["claude-code", "codex"],
            accept=["subscription", "own-key"],
            handoff=True,
            overrides={"permissions": "full"},
        )
    assert (result.runtime, result.output) == ("codex", Invoice(total=4)), result.error
    assert "JSON Schema" in json.dumps(second.server.last["input"])
    assert native_schema(second, 0)["required"] == ["total", "note"]
