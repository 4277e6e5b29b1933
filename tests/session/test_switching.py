"""The instructions are fitted again whenever a session's window changes."""

import asyncio

import pytest

import soba as api
from soba.config.loader import load
from soba.session.local import open_local
from soba.session.options import SessionOptions
from support.chat import SPENT
from support.command import configure, defining, notices
from support.server import ModelServer


@pytest.fixture(autouse=True)
def long_instructions(workspace):
    (workspace / "AGENTS.md").write_text("Keep the lines short.\n" * 1000 + "The last rule.")


@pytest.fixture
def small(server):
    with ModelServer() as other:
        other.window, other.otherwise = 8192, "From the small model."
        providers = server.provider("large"), other.provider("small", contextWindow=8192)
        configure(**defining(*providers))
        yield other


def system_prompt(server):
    return server.last["messages"][0]["content"]


def test_a_switch_gives_the_prompt_that_opening_on_that_model_would(server, small):
    server.otherwise, events = "From the large model.", []

    async def main():
        async with open_local(load(), SessionOptions()) as session:
            await session.run("One")
            await session.switch("small", None)
            assert (await session.run("Two", events.append)).text == "From the small model."
            await session.switch("large", None)
            await session.run("Three")

    asyncio.run(main())
    assert notices(events, "instructions") == [
        "AGENTS.md is too long, so the model gets its first 4096 bytes."
    ]
    assert "The last rule." in system_prompt(server)
    switched = system_prompt(small)
    api.run("Hello", overrides={"provider": "small"})
    assert system_prompt(small) == switched and "The last rule." not in switched


def test_so_does_a_hand_off(server, small):
    server.play(SPENT)
    result = api.run("Hello", runtimes=["large", "small"], handoff=True)
    assert (result.runtime, result.text) == ("small", "From the small model.")


def test_and_a_provider_that_names_a_smaller_window(server):
    server.window, server.otherwise = 8192, "It fits."
    configure(**defining(server.provider(contextWindow=200_000)))
    assert api.run("Hello").text == "It fits."
