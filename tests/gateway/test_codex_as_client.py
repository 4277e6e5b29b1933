"""The real Codex, with the hub as its model provider."""

import json
import subprocess

import pytest

from support.programs import need
from support.script import Fail, Turn, call

pytestmark = [pytest.mark.slow, pytest.mark.timeout(180)]


@pytest.fixture
def codex(endpoint, home, monkeypatch):
    """Runs Codex with the configuration from the docs."""
    need("codex")
    monkeypatch.setenv("SOBA_APP_KEY", endpoint.app.key)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(
        'model_provider = "soba"\n[model_providers.soba]\nname = "Soba"\n'
        f'base_url = "{endpoint.hub.url}/v1"\nenv_key = "SOBA_APP_KEY"\n'
        'http_headers = { "Soba-Accept" = "local, hosted" }\n'
    )

    def run(model, *options):
        words = ["codex", "exec", "--skip-git-repo-check", "--model", model, *options, "Go"]
        return subprocess.run(words, input="", capture_output=True, text=True, timeout=120)

    return run


def test_codex_completes_a_tool_call_on_every_wire(endpoint, codex):
    for wire, server in endpoint.servers.items():
        for model in (f"own-{wire}", f"hosted-{wire}"):
            command = call("exec_command", cmd="echo $((6 * 7))-apples")
            server.play(Turn("I will count.", [command], "A sum."), "There are 42.")
            done = codex(model)
            assert (done.returncode, done.stdout) == (0, "There are 42.\n"), done.stderr
            assert "42-apples" in server.tool_results()[0] and not server.rejections
            assert wire != "messages" or '"signature"' in json.dumps(server.last)


def test_codex_uses_its_freeform_and_deferred_tools(endpoint, codex, workspace):
    """Codex offers these only to a model whose name it knows."""
    server = endpoint.servers["messages"]
    provider = server.provider("known", id="gpt-5.5", pricing={"input": 1, "output": 1})
    provider["models"].append(provider["models"][0] | {"id": "gpt-6.1-sol"})
    endpoint.hub.configure(registry={"customProviders": [provider]})
    endpoint.hub.kill()
    endpoint.hub.start()

    patch = "*** Begin Patch\n*** Add File: note.txt\n+Hello\n*** End Patch\n"
    server.play(call("apply_patch", input=patch), call("tool_search", query="spawn agent"), "Done.")
    done = codex("known/gpt-5.5", "--sandbox", "workspace-write")
    assert done.stdout == "Done.\n", done.stderr
    assert (workspace / "note.txt").read_text() == "Hello\n"
    assert "multi_agent_v1__spawn_agent" in server.tool_names()

    server.play(call("exec", input="text(6 * 7 + '-pears')"), call("collaboration__list_agents"))
    server.play("Done.")
    done = codex("known/gpt-6.1-sol")
    assert done.stdout == "Done.\n", done.stderr
    script, agents = server.tool_results()
    assert "42-pears" in script and "/root" in agents


def test_codex_reports_a_failure_and_recognises_an_overflow(endpoint, codex):
    for wire in ("messages", "responses"):
        server = endpoint.servers[wire]
        server.otherwise = Turn("Half of", ending="error")
        done = codex(f"own-{wire}", "-c", "model_providers.soba.stream_max_retries=0")
        assert done.returncode == 1 and "overloaded" in done.stderr.lower(), done.stderr

        overflow = server.wire.OVERFLOW.format(window=10, tokens=20)
        server.otherwise = Fail(400, server.wire.error(overflow))
        done = codex(f"hosted-{wire}")
        assert done.returncode == 1 and "ran out of room" in done.stderr, done.stderr
