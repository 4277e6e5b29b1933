"""The real Codex, in the test's scratch home, against a scripted server."""

import json
import types
from pathlib import Path

from support import responses
from support.programs import need
from support.script import Call, Fail, call
from support.server import ModelServer

KEY = "dummy-key-for-codex"
MODEL = "gpt-5.5"
"""The one listed model that calls its tools directly, and not from JavaScript."""

_FREEFORM = ("apply_patch", "exec")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")


def _stream(turn):
    """As the Responses wire does, with Codex's freeform calls."""
    content, end = responses.stream(turn)
    items = {item["id"]: item for item in end[0]["response"]["output"]}
    for item in items.values():
        if item.get("name") in _FREEFORM:
            item.update(type="custom_tool_call", input=item.pop("arguments"))
    for event in content:
        if event["type"] == "response.output_item.added":
            item = items[event["item"]["id"]]
            event["item"] = item | {key: [] for key in ("content", "summary") if key in item}
    return content, end


def _tool_results(body):
    outputs = (item["output"] for item in body["input"] if item.get("type") in _OUTPUTS)
    return [
        output if isinstance(output, str) else "".join(part.get("text", "") for part in output)
        for output in outputs
    ]


WIRE = types.SimpleNamespace(
    **vars(responses)
    | {
        "validate": lambda body: None,
        "stream": _stream,
        "tool_results": _tool_results,
        "tool_names": lambda body: [t.get("name", t["type"]) for t in body.get("tools", [])],
    }
)


class Harness:
    runtime = "codex"

    def __init__(self, monkeypatch):
        need("codex")
        self.server = ModelServer(WIRE)
        self.config = Path.home() / ".codex" / "config.toml"
        monkeypatch.setenv("SCRIPTED_CODEX_KEY", KEY)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    def __enter__(self):
        self.server.__enter__()
        self.configure()
        return self

    def __exit__(self, *exception):
        self.server.__exit__(*exception)

    def configure(self, more="", retries=0, sign_in='env_key = "SCRIPTED_CODEX_KEY"'):
        """Write the owner's config.toml. `more` may start with top-level keys."""
        self.config.parent.mkdir(exist_ok=True)
        self.config.write_text(
            f'model = "{MODEL}"\nmodel_provider = "scripted"\nanalytics.enabled = false\n{more}\n'
            f'[model_providers.scripted]\nname = "scripted"\nbase_url = "{self.server.url}"\n'
            f'wire_api = "responses"\n{sign_in}\n'
            f"request_max_retries = 0\nstream_max_retries = {retries}\n"
        )

    def sign_out(self):
        self.configure(sign_in="requires_openai_auth = true")

    def store_key(self):
        """What `codex login --with-api-key` leaves."""
        self.sign_out()
        stored = {"auth_mode": "apikey", "OPENAI_API_KEY": KEY}
        self.config.with_name("auth.json").write_text(json.dumps(stored))

    def play(self, *steps):
        self.server.play(*steps)

    def shell(self, command, **arguments):
        return call("exec_command", cmd=command, **arguments)

    def patch(self, *lines):
        return Call("apply_patch", "\n".join(["*** Begin Patch", *lines, "*** End Patch\n"]))

    def edit(self, path, old, new):
        removed = (f"-{line}" for line in old.splitlines())
        added = (f"+{line}" for line in new.splitlines())
        return self.patch(f"*** Update File: {path}", "@@", *removed, *added)

    def app_tool(self, name, /, **arguments):
        return call(name, **arguments)

    def plan_limit(self):
        limit = {"type": "usage_limit_reached", "plan_type": "plus", "resets_at": 4_102_444_800}
        return Fail(429, {"error": {"message": "The usage limit has been reached", **limit}})
