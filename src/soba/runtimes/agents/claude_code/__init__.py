"""The driver that runs the user's installed Claude Code over its stdio protocol."""

from soba.runtimes.agents.claude_code.detection import probe
from soba.runtimes.agents.claude_code.session import run
from soba.runtimes.agents.driver import AgentDriver
from soba.runtimes.agents.factory import AgentFactory

FACTORY = AgentFactory(
    AgentDriver(
        program="claude",
        install_command="npm install -g @anthropic-ai/claude-code",
        vendor="anthropic",
        key_variables=frozenset({"ANTHROPIC_API_KEY"}),
        probe=probe,
        run=run,
    )
)
