"""The hub tutorial's Python examples print what the page says that they print."""

import json
import re
from pathlib import Path

import pytest

from support.hub import Hub, Machine
from support.script import call

PAGE = (Path(__file__).parents[2] / "docs/apps/hub-tutorial.md").read_text()


@pytest.mark.slow
def test_the_python_examples_print_the_output_shown(server, tmp_path, monkeypatch, capsys):
    examples = re.findall(r"(?s)```python\n(.*?)```\n\n```text\n(.*?)```", PAGE)
    assert len(examples) == PAGE.count("```python") == 3
    cloud = json.loads(re.search(r'(?s)```json\n(\{\s+"baseUrl".*?)```', PAGE)[1])
    monkeypatch.setenv(cloud["apiKeyEnv"], "a-key-for-the-scripted-server")
    server.otherwise = "Hello."

    with Hub(tmp_path / "hub") as hub, Machine(tmp_path / "laptop") as laptop:
        hub.configure(
            registry={"customProviders": [cloud | {"id": "cloud", "baseUrl": server.url}]}
        )
        laptop.configure(registry={"customProviders": [laptop.server.provider("lab", id="coder")]})
        laptop.server.play(call("lookup_order", number=7), "Order 7 has shipped.")
        laptop.server.otherwise = "Hello."
        laptop.start()
        app = hub.start().app("Shop", "--monthly-budget", "20")
        laptop.pair(app, user="u_42")

        monkeypatch.setenv("SOBA_HUB_URL", hub.url)
        monkeypatch.setenv("SOBA_HUB_KEY", app.key)
        # Unlike Soba, the OpenAI client would send loopback requests to the tests' closed proxy.
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        for code, shown in examples:
            exec(code, {})
            assert capsys.readouterr().out == shown
