"""A runtime that is added to the registry is found like the built-in ones."""

import sys

import pytest

import soba
from soba.config.runtime_registry import RUNTIMES, RuntimeEntry, register_runtime
from soba.core.offers import RuntimeOffer
from soba.engine.run import RunOutcome
from soba.runtimes.agents.driver import AgentDriver
from soba.runtimes.agents.factory import AgentFactory


async def probe(program):
    return RuntimeOffer(id="echo", name="Echo", family="agent", cost_class="local")


async def run(program, task, bridge):
    bridge.message(f"{task.model} heard: {task.prompt}", final=True)
    return RunOutcome("completed")


FACTORY = AgentFactory(
    AgentDriver(
        program="echo",
        install_command="apt install coreutils",
        vendor="openai",
        key_variables=frozenset(),
        probe=probe,
        run=run,
    )
)


@pytest.fixture(autouse=True)
def echo(monkeypatch):
    monkeypatch.setitem(sys.modules, "echo_runtime", sys.modules[__name__])
    register_runtime(RuntimeEntry(id="echo", name="Echo", factory="echo_runtime:FACTORY"))
    yield
    del RUNTIMES["echo"]


def test_it_is_chosen_by_the_settings_and_by_matching():
    named = soba.run("Hello", overrides={"model": "echo/loud"})
    assert (named.runtime, named.text) == ("echo", "loud heard: Hello")
    matched = soba.run("Hello", runtimes=["echo"])
    assert (matched.runtime, matched.model, matched.status) == ("echo", "auto", "completed")
    assert soba.run("More", session=named.session_id).model == "loud"


def test_an_id_is_registered_once():
    with pytest.raises(soba.ConfigError, match="`codex` already"):
        register_runtime(RuntimeEntry(id="codex", name="Another", factory="echo_runtime:FACTORY"))
