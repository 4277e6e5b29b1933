"""The real opencode, with a dummy key, pointed at a scripted server."""

import os

from support.chat import SPENT
from support.command import configure, write_json
from support.programs import need
from support.script import Fail, call
from support.server import ModelServer


def skip_install(folder):
    """Keep opencode from asking npm for its plugin library, in a folder of its settings."""
    lock = {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}
    (write_json(f"{folder}/package-lock.json", lock).parent / "node_modules").mkdir()


class Harness:
    runtime = "opencode"

    def __init__(self, monkeypatch):
        need("opencode")
        self._monkeypatch = monkeypatch
        self.server = ModelServer()
        self.server.rules = []
        self.play = self.server.play

    def __enter__(self):
        self.server.__enter__()
        self.set_up()
        configure(acpAgents={"opencode": {}})
        for name in ("MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS"):
            self._monkeypatch.setenv(f"OPENCODE_DISABLE_{name}", "1")
        self._monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
        skip_install("~/.config/opencode")
        return self

    def __exit__(self, *exception):
        self.server.__exit__(*exception)

    def set_up(self, **settings):
        """Write the user's own opencode settings."""
        limit = {"context": 200_000, "output": 8000}
        priced = {"cost": {"input": 1, "output": 2}, "limit": limit}
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": self.server.url, "apiKey": "dummy-key-for-opencode"},
            "models": {"scripted": priced, "gpt-5-unpriced": {"limit": limit}},
        }
        own = {"model": "lab/scripted", "provider": {"lab": provider}}
        write_json("~/.config/opencode/opencode.json", own | settings)

    def shell(self, command):
        return call("bash", command=command)

    def edit(self, path, old, new):
        return call("edit", filePath=os.path.abspath(path), oldString=old, newString=new)

    def app_tool(self, name, /, **arguments):
        return call(f"soba_{name}", **arguments)

    def plan_limit(self):
        """It retries a 429 for as long as it is left to."""
        return Fail(402, SPENT.body)

    def sign_out(self):
        write_json("~/.config/opencode/opencode.json", {})
