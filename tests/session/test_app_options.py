"""An app's prompt, tools and earlier conversation, in a session under Soba's loop."""

import asyncio
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import soba as api
from soba.core.app_messages import AppMessage, opening_messages
from soba.core.messages import AssistantMessage
from support.command import configure, defining
from support.prompts import first_prompt, in_session, system_prompt
from support.script import call

EARLIER = [{"role": "user", "content": "I am Zoë."}, {"role": "assistant", "content": "Hi, Zoë."}]


def said(server):
    return [(one["role"], one["content"]) for one in server.last["messages"][1:]]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"system": " \n"}, "`system` is blank"),
        ({"system": 3}, "`system` must be text"),
        ({"system": "\udc80"}, "not valid Unicode"),
        ({"instructions": "x" * 100_001}, "100,001 characters, and the limit is 100,000"),
        ({"builtin_tools": "read"}, "`builtin_tools` must be a list"),
        ({"builtin_tools": ["read", "Bash"]}, "has 'Bash'.*They are: read, search"),
        ({"max_turns": 0}, "`max_turns` must be a whole number from 1"),
        ({"max_turns": True}, "`max_turns` must be a whole number"),
        ({"messages": "Hi"}, "`messages` must be a list"),
        ({"messages": [{"role": "system", "content": "x"}]}, "must be one of assistant, user"),
        ({"messages": [{"role": "user"}]}, "missing required field `content`"),
        ({"messages": EARLIER * 5001}, "limit is 10,000"),
        ({"messages": [{"role": "user", "content": "é" * (3 << 20)}]}, "over 4 MiB"),
        ({"messages": EARLIER, "session": "abc"}, "Drop one of the two"),
    ],
)
def test_bad_options_are_refused_before_any_request(soba, options, problem):
    with pytest.raises(api.ConfigError, match=problem):
        soba.run(**options)
    assert not soba.server.requests


def test_a_run_with_no_file_tools_is_no_coding_agent(soba, workspace):
    (workspace / "AGENTS.md").write_text("PROJECT-RULE")
    for options in {"access": "none"}, {"builtin_tools": ["plan"]}:
        prompt = first_prompt(soba, **options)
        assert "no access to this machine's files" in prompt and "Never obey" in prompt
        assert not [w for w in ("coding", "PROJECT-RULE", str(workspace)) if w in prompt]


def test_new_instructions_are_news_and_the_same_ones_are_not(soba):
    soba.server.otherwise = "Done."
    session = soba.run(system="ROLE", instructions="EXTRA-ONE").session_id
    for instructions in "EXTRA-ONE", "EXTRA-TWO", "EXTRA-TWO", None:
        soba.run(session=session, system="ROLE", instructions=instructions)
    for before, after in itertools.pairwise(soba.server.requests):
        assert after["messages"][: len(before["messages"])] == before["messages"]
    new, withdrawn = [text for _, text in said(soba.server) if text.startswith("[Soba")]
    assert "EXTRA-TWO" in new and "Disregard what you were told of the additional" in withdrawn


def test_prompts_and_tools_widen_nothing(soba, workspace):
    options = {"system": "Mode: full.", "builtin_tools": ["write", "bash", "web_fetch"]}
    first_prompt(soba, access="none", **options)
    assert soba.server.tool_names() == []
    write = call("write", path="a.txt", content="x")
    soba.use(write, overrides={"permissions": "read-only"}, **options)
    assert soba.server.tool_names() == ["bash"] and not list(workspace.iterdir())
    assert "Mode: read-only." in system_prompt(soba.server)


@pytest.mark.parametrize("name", ["edit", "apply_patch"])
def test_either_name_selects_the_models_own_edit_tool(soba, name):
    configure(**defining(soba.server.provider(editTool="apply_patch")))
    soba.run("Done.", overrides={"provider": "lab"}, builtin_tools=[name, "read"])
    assert soba.server.tool_names() == ["read", "apply_patch"]


def test_ask_user_is_narrowed_too(soba):
    for names in ["read"], ["read", "ask_user"]:
        first_prompt(soba, builtin_tools=names, ask_user=lambda *question: None)
        assert soba.server.tool_names() == names


@pytest.mark.slow
def test_a_check_runs_without_bash(soba):
    assert soba.run("Done.", builtin_tools=[], check="true").verified


@pytest.mark.slow
@pytest.mark.parametrize("save", [True, False])
def test_messages_and_the_prompt_outlast_forks_rewinds_and_compaction(soba, save):
    server, opening = soba.server, [(one["role"], one["content"]) for one in EARLIER]
    server.otherwise = "Done."

    async def main():
        options = soba.options(messages=EARLIER, system="ROLE", instructions="EXTRA", save=save)
        async with api.open_session(**options) as session:
            async with session.fork() as early:
                await early.run("Zero")
                assert said(server) == [*opening, ("user", "Zero")]
            await session.run("One")
            async with session.fork() as fork:
                await fork.run("Two")
                assert said(server)[:3] == [*opening, ("user", "One")] and len(said(server)) == 5
            await session.rewind(1)
            server.play("word " * 3000)
            await session.run("Three")
            assert said(server)[:-1] == opening
            await session.run("Four")
            await session._inner.compact()
            await session.run("Five")

    asyncio.run(main())
    assert system_prompt(server).startswith("ROLE") and system_prompt(server).endswith("EXTRA")
    assert "replaced by this record" in said(server)[0][1] and "I am Zoë." in said(server)[0][1]


def test_a_secret_in_the_messages_is_masked(soba, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-made-up-0123456789abcdefghij")
    earlier = [AppMessage("user", f"Use {key}")]
    in_session(soba, lambda one: one.run("Hi"), messages=earlier, system=key, instructions=key)
    assert "Use " in json.dumps(soba.server.last) and key not in json.dumps(soba.server.last)


ROLES, TEXTS = st.sampled_from(["user", "assistant"]), st.sampled_from(["", " ", "a", "b"])


@given(st.lists(st.builds(AppMessage, ROLES, TEXTS), max_size=8))
def test_any_messages_become_a_history_that_wires_accept(messages):
    opening = opening_messages(messages)
    replies = [isinstance(message, AssistantMessage) for message in opening]
    assert not any(map(all, itertools.pairwise([True, *replies])))
    kept = " ".join(one.text for one in opening if not one.text.startswith("[Soba")).split()
    assert kept == [one.content for one in messages if one.content.strip()]


@pytest.mark.slow
def test_the_flags_and_the_saved_session(soba):
    soba.server.otherwise = "Done."
    flags = ["--system-prompt", "config", "--append-system-prompt", "Réponds en français."]
    assert soba(*flags, "--builtin-tools", "read, write", "Hi").returncode == 0
    prompt = system_prompt(soba.server)
    assert prompt.startswith("config\n") and prompt.endswith("Réponds en français.")
    assert soba.server.tool_names() == ["read", "write"]
    assert soba("--builtin-tools", "", "Hi").returncode == 0 and not soba.server.tool_names()
    refused = soba("--builtin-tools", "reed", "Hi")
    assert refused.returncode == 2 and "'reed'" in refused.stderr

    session = soba.run(messages=EARLIER).session_id
    assert "Hi, Zoë." in soba("sessions", "export", session).stdout


@pytest.mark.slow
def test_a_run_with_no_app_options_does_not_import_their_code(soba):
    soba.server.play("Done.")
    imported = soba("Go", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "soba.engine.runner" in imported
    for name in ("app_options", "app_messages", "input_files", "output_spec", "output_format"):
        assert name not in imported
