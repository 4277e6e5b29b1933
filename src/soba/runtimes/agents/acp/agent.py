"""How to start an ACP agent of which Soba knows only the user's settings."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from soba.config.loader import Config
from soba.config.runtime_registry import ACP_PRESETS, runtime_entries
from soba.runtimes.agents.acp.calls import AcpCall
from soba.runtimes.agents.driver import AgentExecutable
from soba.runtimes.sign_in_state import sign_in_command


class LaunchOptions(Struct, frozen=True):
    """What a preset needs to know to configure one process of its agent."""

    scratch: Path
    """A private folder that lasts as long as the process."""
    shell: Path | None = None
    """The program named `bash` that the agent must run commands with. A probe has none."""
    tools: tuple[str, ...] = ()
    """The kinds of tool that the agent may keep, by the names of Soba's own."""
    command_timeout_ms: int = 0
    confined: bool = False
    """Whether the run is an app's, for which nobody can open a path outside the workspace."""


class Launch(Struct, frozen=True):
    """The arguments of an agent's process, and the variables that override its environment."""

    args: Sequence[str]
    variables: Mapping[str, str] = {}


class AcpAgent:
    """One of the agents in `acpAgents`. A preset is a subclass, which knows its agent's ways."""

    install_command = ""
    native_tools: tuple[str, ...] = ()
    takes_mcp_servers = True
    uses_command_gate = False
    """Whether `launch` makes it run each command with `LaunchOptions.shell`."""
    asks_before_describing = False
    """Whether a call's arguments can arrive after the request for permission."""

    def __init__(self, agent_id: str, config: Config) -> None:
        self.id = agent_id
        self.name = runtime_entries(config.settings)[agent_id].name
        self.settings = config.settings.acp_agents[agent_id]
        self.command = self.settings.command or ACP_PRESETS[agent_id].command
        self.sign_in_command = sign_in_command(config, agent_id)
        self.idle_seconds = config.settings.idle_timeout_seconds or 600
        self.empty_folder = config.home.state / "acp"
        """Where the process starts, so that no launcher or interpreter sees the repository."""

    @property
    def key_variables(self) -> frozenset[str]:
        """The providers' keys that it gets without being given them in `env`."""
        return frozenset()

    def launch(self, program: AgentExecutable, options: LaunchOptions) -> Launch:
        """Say how to start the agent. Raises ModelError."""
        return Launch(self.settings.args)

    def is_signed_out(self, program: AgentExecutable, models: Sequence[str]) -> bool:
        """Whether it is signed out, although it has opened a session with these models."""
        return False

    def why_workspace_is_unsafe(self, root: Path) -> str | None:
        """What the agent would load from a workspace whatever Soba tells it, if anything."""
        return None

    def loads(self, path: Path) -> bool:
        """Whether writing to `path` could make the workspace unsafe."""
        return False

    def also_reads(self, call: AcpCall, root: Path) -> list[str]:
        """The paths that a read or a search may take in, besides those in `call.paths`.

        Raises ToolError if they cannot be known.
        """
        return []

    def complete(self, call: AcpCall) -> None:
        """Fill in the name and the arguments of a call, where the agent gives them elsewhere."""

    def command_in(self, script: str) -> str:
        """The model's command in the script that the agent has given its shell."""
        return script

    def _with_arguments(self, *required: str) -> list[str]:
        """The user's arguments, followed by those of `required` that they lack."""
        return [*self.settings.args, *(one for one in required if one not in self.settings.args)]
