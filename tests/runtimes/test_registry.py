"""A runtime that is added to the registry is found like the built-in ones."""

import asyncio
import sys

import pytest

import soba
from soba.cli.worker import _main as worker_main
from soba.config.runtime_registry import RUNTIMES, RuntimeEntry, register_runtime
from soba.core.offers import RuntimeOffer
from soba.engine.run import RunOutcome
from soba.runtimes.agents.driver import AgentDriver
from soba.runtimes.agents.factory import AgentFactory
from soba.worker.grant_policy import detect_offers
from soba.worker.grants import Grant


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


def test_it_can_be_granted_but_gets_no_shell_without_a_sandbox_of_its_own(workspace, capsys):
    pair = ["pair", "http://127.0.0.1:9", "CODE", "--runtime", "echo", "--dir", str(workspace)]
    with pytest.raises(soba.SobaError):  # the warning comes first, and then there is no hub
        worker_main(pair)
    assert "may not be able to confine" in capsys.readouterr().out
    grant = Grant(id="id", hub="", app="", token="", folder=str(workspace), runtimes=("echo",))
    (offer,) = asyncio.run(detect_offers(grant, has_shell=True)).offers
    assert (offer.id, offer.capabilities) == ("echo", ("files",))
