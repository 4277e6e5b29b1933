"""Actions: what a tool call is about to do, described for the permission policy."""

from msgspec import Struct


class FileEditAction(Struct, frozen=True):
    """Creating, changing or deleting files."""

    tool: str
    paths: str
    """The files as the user knows them, separated by commas."""
    diff: str = ""
    protection: str = ""
    """Why the runtime itself wants approval for these paths, if it does."""
    targets: tuple[str, ...] = ()
    """The resolved, absolute paths, if the tool is sure to write no others."""


class OutsideReadAction(Struct, frozen=True):
    """Reading or searching a path outside the session's folders."""

    tool: str
    path: str
    """As the model gave it."""
    target: str
    """The resolved, absolute path."""
    hidden: bool = False
    has_sandbox: bool = False
    """Whether commands have a working sandbox."""
    has_shell: bool = False
    """Whether the run is offered Soba's own `bash`. The pipeline fills this in."""


class ShellCommandAction(Struct, frozen=True):
    """Running a shell command."""

    tool: str
    command: str
    no_sandbox_reason: str | None = None
    """Why the command would run outside the sandbox, or None if it would not."""
    escalation: bool = False
    """The model or the agent chose to leave the sandbox, as opposed to there being none."""
    untrusted_programs: tuple[str, ...] = ()
    """Programs on PATH that the model could have written. `Permissions` fills this in."""


class McpCallAction(Struct, frozen=True):
    """Calling an MCP tool that its server does not declare read-only."""

    tool: str
    arguments: str
    """As JSON."""


class UnsandboxedToolAction(Struct, frozen=True):
    """Calling an agent's own tool that reaches the network, or anything else unsandboxed."""

    tool: str
    arguments: str
    """As JSON."""
    network: bool


class NetworkAction(Struct, frozen=True):
    """Connecting to a host, for a sandboxed command or for one of Soba's own tools."""

    tool: str
    host: str
    """As `config.host_entries` normalizes it."""
    port: int
    command: str = ""
    """The running command that wants the connection, if it is not the tool itself."""
    listed: bool = False
    """Whether an allowed entry covers it. `Permissions` fills this in."""


Action = (
    FileEditAction
    | OutsideReadAction
    | ShellCommandAction
    | McpCallAction
    | UnsandboxedToolAction
    | NetworkAction
)
