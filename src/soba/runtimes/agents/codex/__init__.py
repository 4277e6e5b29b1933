"""The driver that runs the user's installed Codex through `codex app-server`."""

from soba.runtimes.agents.codex.detection import probe
from soba.runtimes.agents.codex.session import run
from soba.runtimes.agents.codex.thread_settings import KEY_VARIABLES
from soba.runtimes.agents.driver import AgentDriver
from soba.runtimes.agents.factory import AgentFactory

FACTORY = AgentFactory(
    AgentDriver(
        program="codex",
        install_command="npm install -g @openai/codex",
        vendor="openai",
        key_variables=KEY_VARIABLES,
        probe=probe,
        run=run,
    )
)
