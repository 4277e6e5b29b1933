"""`soba acp` as an agent that the user has defined, with a home of its own."""

from pathlib import Path

from support import own_loop
from support.command import configure, defining, write_json
from support.script import call


class Harness(own_loop.Harness):
    runtime = "inner"

    def __enter__(self):
        self.server.__enter__()
        self._home = Path.home() / "inner-home"
        reasoning = {"control": "effort", "supportedEfforts": ["low", "high"]}
        provider = {
            **self.server.provider(reasoning=reasoning),
            "reasoningTransport": "openai_chat",
            "apiKeyEnv": "LAB_KEY",
        }
        provider["models"] += [{"id": "other", "contextWindow": 200_000}]
        write_json(self._home / "config.json", defining(provider))
        env = {"SOBA_HOME": str(self._home), "LAB_KEY": "a-made-up-key"}
        self.entry = {"command": "soba", "args": ["acp", "--permissions", "ask"], "env": env}
        configure(acpAgents={"inner": self.entry})
        return self

    def app_tool(self, name, /, **arguments):
        return call(f"mcp__soba__{name}", **arguments)

    def sign_out(self):
        (self._home / "config.json").unlink()
