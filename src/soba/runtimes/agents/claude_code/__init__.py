"""The driver of the owner's Claude Code, over its stdio protocol."""

from soba.runtimes.agents.claude_code.detection import probe
from soba.runtimes.agents.claude_code.session import run

__all__ = ["KEY_VARIABLES", "probe", "run"]

KEY_VARIABLES = frozenset({"ANTHROPIC_API_KEY"})
