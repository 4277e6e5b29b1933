"""The fixture that runs a test under Soba's loop, and among the slow tests under each agent."""

import pytest

from support import claude_code, codex, own_loop


@pytest.fixture(
    params=[
        pytest.param(own_loop, id="own-loop"),
        pytest.param(claude_code, id="claude-code", marks=pytest.mark.slow),
        pytest.param(codex, id="codex", marks=pytest.mark.slow),
    ]
)
def agent(request, monkeypatch):
    with request.param.Harness(monkeypatch) as harness:
        yield harness
