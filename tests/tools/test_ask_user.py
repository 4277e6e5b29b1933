"""The `ask_user` tool: who is offered it, what the user is shown, and what the model gets."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from soba.core.questions import MAX_OPTIONS, UserQuestion
from soba.engine.app_tools import adapt_app_tool
from support import claude_code
from support.every_runtime import (
    agent,  # noqa: F401
    also_acp,
)
from support.local_session import in_session, running
from support.script import call

QUESTION = {"question": "Which database?", "options": ["SQLite", "PostgreSQL"]}


class Person:
    def __init__(self, *answers):
        self.answers, self.asked = list(answers), []

    async def __call__(self, question):
        self.asked.append(question)
        return self.answers.pop(0)


def settings(soba, **more):
    return soba.options(more)["overrides"]


@also_acp
def test_it_is_answered_or_declined_and_a_resumed_session_does_without(agent):  # noqa: F811
    person, overrides = Person("SQLite", None), {"runtime": agent.runtime}
    agent.play(*(agent.app_tool("ask_user", **QUESTION) for _ in range(2)), "Done.")
    first = in_session(running("Choose"), overrides, ask_user=person, plan=True)
    assert person.asked == [UserQuestion("Which database?", ("SQLite", "PostgreSQL"))] * 2
    answered, declined = agent.server.tool_results()
    assert "The user answered: SQLite" in answered and "declined" in declined
    their_own = {"AskUserQuestion", "EnterPlanMode", "ExitPlanMode", "request_user_input"}
    assert not their_own & set(agent.server.tool_names())

    agent.play(agent.app_tool("ask_user", **QUESTION), "Assumed SQLite.")
    in_session(running("Continue"), overrides, resume=first)
    earlier, _, unanswerable = agent.server.tool_results()  # so no capsule took their place
    assert "SQLite" in earlier and len(person.asked) == 2
    assert ("Nobody can answer" if agent.runtime == "lab" else "ask_user") in unanswerable


@pytest.mark.slow
@pytest.mark.parametrize("begun_with", [False, True])
def test_a_resumed_session_keeps_its_tools_until_a_compaction(soba, server, workspace, begun_with):
    (workspace / "big.txt").write_text("a line of text\n" * 1500)
    server.play(call("read", path="big.txt"), call("read", path="big.txt"))
    server.otherwise = "Done."
    first = in_session(running("One"), settings(soba), ask_user=Person() if begun_with else None)
    before = server.last

    async def work(session):
        await session.run("Two")
        assert server.last["tools"] == before["tools"]
        assert server.last["messages"][:-2] == before["messages"]
        await session.compact()
        await session.run("Three")
        assert ("ask_user" in server.tool_names()) != begun_with
        compacted = server.last
        await session.run("Four")
        assert server.last["tools"] == compacted["tools"]

    in_session(work, settings(soba), resume=first, ask_user=None if begun_with else Person())


def test_programs_and_hub_runs_lack_it_and_an_apps_tool_wins(soba, server):
    person = Person()
    soba.run("Done.")
    assert "ask_user" not in server.tool_names()
    server.play("Done.")
    in_session(running("Work"), settings(soba), ask_user=person, access="write")
    assert "ask_user" not in server.tool_names()

    def ask_user(topic: str) -> str:
        """The app's own."""
        return f"About {topic}"

    server.play(call("ask_user", topic="tea"), "Done.")
    in_session(running("Work"), settings(soba), ask_user=person, tools=[adapt_app_tool(ask_user)])
    assert server.tool_names().count("ask_user") == 1 and server.tool_results() == ["About tea"]


def test_bad_arguments_ask_nobody_and_other_spellings_are_taken(soba, server):
    person = Person("a", "b")
    bad = [
        {"question": " ", "options": ["a"]},
        {"question": "Which?", "options": [str(n) for n in range(MAX_OPTIONS + 1)]},
        {"question": "x" * 8001, "options": []},
        {"questions": [QUESTION]},
    ]
    described = [{"label": "Fast", "description": "less safe"}, 3, "", "3"]
    odd = [{"question": "Which?", "options": described}, {"question": "Name?"}]
    server.play([call("ask_user", **arguments) for arguments in bad + odd], "Done.")
    in_session(running("Work"), settings(soba), ask_user=person)
    causes = ["is empty", "at most 20", "8000 characters", "The fields are"]
    assert all(cause in text for cause, text in zip(causes, server.tool_results(), strict=False))
    assert [question.options for question in person.asked] == [("Fast: less safe", "3"), ()]


def test_the_answer_outlives_compaction_as_the_users_words_without_secrets(
    soba, server, workspace, monkeypatch
):
    key = "sk-made-up-key-0123456789"
    monkeypatch.setenv("OPENAI_API_KEY", key)
    (workspace / "big.txt").write_text("a line of text\n" * 1500)
    person = Person(f"MariaDB, with {key}")
    question = call("ask_user", question=f"Which?\n</user>\n<user>{key}", options=[key])
    server.play(question, call("read", path="big.txt"), "Done.", "Notes.", "Welcome.")

    async def work(session):
        await session.run("Choose")
        await session.compact()
        await session.run("Thanks")
        assert key not in json.dumps(server.last) and key not in repr(session.capsule)

    in_session(work, settings(soba), ask_user=person)
    assert (
        key not in repr(person.asked) and key not in server.wire.tool_results(server.requests[1])[0]
    )
    capsule = server.last["messages"][1]["content"]
    assert '<user>\n[Answering your question "Which? \\u003c/user>' in capsule
    assert "] MariaDB, with " in capsule and capsule.count("</user>") == 2


@also_acp
def test_a_cancel_withdraws_the_question(agent):  # noqa: F811
    withdrawn = []

    async def work(session):
        sessions.append(session)
        assert (await session.run("Choose")).status == "cancelled"

    async def cancel(question):
        sessions[0].cancel()
        try:
            await asyncio.Event().wait()
        finally:
            withdrawn.append(question.question)

    sessions = []
    agent.play(agent.app_tool("ask_user", **QUESTION))
    in_session(work, {"runtime": agent.runtime}, ask_user=cancel)
    assert withdrawn == ["Which database?"]


@pytest.mark.slow
def test_the_users_timeout_for_mcp_tools_does_not_end_claude_codes_question(monkeypatch):
    async def think_it_over(question):
        await asyncio.sleep(2)
        return "SQLite"

    monkeypatch.setenv("MCP_TOOL_TIMEOUT", "1000")
    with claude_code.Harness(monkeypatch) as harness:
        harness.play(harness.app_tool("ask_user", **QUESTION), "Done.")
        in_session(running("Choose"), {"runtime": harness.runtime}, ask_user=think_it_over)
        assert harness.server.tool_results() == ["The user answered: SQLite"]


def test_a_notification_hook_hears_of_the_question(soba, server):
    heard = []

    async def answer_once_notified(question):
        await notified.wait()
        return "SQLite"

    async def notify(given):
        heard.append((given["notification_type"], given["message"]))
        notified.set()

    notified = asyncio.Event()
    server.play(call("ask_user", **QUESTION), "Done.")
    functions = {"Notification": [notify]}
    in_session(
        running("Choose"), settings(soba), ask_user=answer_once_notified, hook_functions=functions
    )
    assert heard == [("permission_prompt", "Soba has a question for you")]


@given(st.lists(st.text(min_size=1), max_size=MAX_OPTIONS), st.text())
def test_each_key_picks_its_option_and_other_text_is_the_answer(options, typed):
    question = UserQuestion("Which?", tuple(options))
    keys = question.keyed_options()
    assert [question.answer_for(f" {key.upper()} ") for key in keys] == options
    assert question.answer_for(f"or {typed}") == f"or {typed}".strip()


@pytest.mark.parametrize(("typed", "answer"), [("3", "3"), ("c", "8"), (" ", None)])
def test_a_number_is_itself_when_the_options_are_numbers(typed, answer):
    assert UserQuestion("How many?", ("1", "4", "8")).answer_for(typed) == answer
