"""The fixture that runs a test under Soba's loop, and among the slow tests under each agent."""

import pytest

from support import claude_code, codex, own_loop, soba_acp

_RUNTIMES = [
    pytest.param(own_loop, id="own-loop"),
    pytest.param(claude_code, id="claude-code", marks=pytest.mark.slow),
    pytest.param(codex, id="codex", marks=pytest.mark.slow),
]

also_acp = pytest.mark.parametrize(
    "agent",
    [*_RUNTIMES, pytest.param(soba_acp, id="soba-acp", marks=pytest.mark.slow)],
    indirect=True,
)
"""Runs a test under an ACP agent too. Many tests need what that protocol cannot carry."""


@pytest.fixture(params=_RUNTIMES)
def agent(request, monkeypatch):
    with request.param.Harness(monkeypatch) as harness:
        yield harness
