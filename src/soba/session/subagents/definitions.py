"""What defines a sub-agent, and the built-in ones."""

from typing import TYPE_CHECKING

from msgspec import Struct

from soba.core.setup_files import SetupFile

if TYPE_CHECKING:
    from soba.session.tool_rules import ToolRule


class Subagent(Struct, frozen=True, kw_only=True):
    """What a sub-agent is for, what it is told, and how it is narrower than its parent."""

    name: str
    description: str
    prompt: str = ""
    read_only: bool = False
    tools: "tuple[ToolRule, ...] | None" = None
    """The tools that it may have, or None for all of its parent's."""
    disallowed: "tuple[ToolRule, ...]" = ()
    runtime: str | None = None
    model: str | None = None
    is_from_repository: bool = False


EXPLORE = Subagent(
    name="explore",
    description="Searches, reads and runs commands. Calls in one turn run at once.",
    read_only=True,
)
GENERAL = Subagent(name="general", description="Can edit and run commands. One at a time.")
BUILT_IN = {agent.name: agent for agent in (EXPLORE, GENERAL)}


class SubagentCatalogue(Struct, frozen=True):
    """A session's sub-agents by name, and what became of each file that defines one."""

    agents: dict[str, Subagent]
    files: list[SetupFile] = []
    warnings: list[str] = []
