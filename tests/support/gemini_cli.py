"""The real Gemini CLI, with a dummy key, pointed at a scripted server."""

import json
import types

from support import chat
from support.command import configure, write_json
from support.programs import need
from support.script import Raw, as_step, call
from support.server import ModelServer

WIRE = types.SimpleNamespace(ROUTE="GenerateContent", validate=lambda body: None, error=chat.error)


def _reply(step):
    turn = as_step(step, None)
    parts = [{"text": turn.text}] if turn.text else []
    parts += [
        {"functionCall": {"name": c.name, "args": json.loads(c.arguments)}} for c in turn.calls
    ]
    candidate = {"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}
    usage = {"promptTokenCount": 100, "candidatesTokenCount": 10}
    return Raw([{"candidates": [candidate], "usageMetadata": usage}])


class Harness:
    runtime = "gemini-cli"

    def __init__(self, monkeypatch):
        need("gemini")
        self._monkeypatch = monkeypatch
        self.server = ModelServer(WIRE)
        self.server.rules = []

    def __enter__(self):
        self.server.__enter__()
        settings = {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "privacy": {"usageStatisticsEnabled": False},
            "model": {"name": "gemini-2.5-flash"},
        }
        write_json("~/.gemini/settings.json", settings)
        configure(acpAgents={"gemini-cli": {}})
        self._monkeypatch.setenv("GEMINI_API_KEY", "dummy-key-for-gemini-cli")
        self._monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", self.server.origin)
        self._monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
        return self

    def __exit__(self, *exception):
        self.server.__exit__(*exception)

    def play(self, *steps):
        self.server.play(*map(_reply, steps))

    def shell(self, command):
        return call("run_shell_command", command=command)

    def edit(self, path, old, new):
        return call("replace", file_path=path, old_string=old, new_string=new, instruction="Edit")

    def sign_out(self):
        self._monkeypatch.delenv("GEMINI_API_KEY")
