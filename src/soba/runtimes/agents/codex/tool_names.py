"""The names of Codex's built-in tools, and aliases for app tools that would clash with them."""

from soba.core.builtin_tools import TASK_DESCRIPTION
from soba.core.questions import ASK_USER_DESCRIPTION
from soba.runtimes.agents.codex.rpc import Json

# Codex has no method that lists its built-in tools.
NATIVE_TOOLS = (
    "exec_command",
    "write_stdin",
    "apply_patch",
    "update_plan",
    "view_image",
    "web_search",
)
_ALIAS_PREFIX = "app__"
# Codex's hooks know `exec_command` as `Bash`.
_RESERVED_NAMES = (*NATIVE_TOOLS, "Bash")


def to_codex_name(tool: str) -> str:
    """Return an app tool's name for Codex, prefixed if Codex reserves it for its own tools."""
    reserved = tool in _RESERVED_NAMES or tool.startswith("mcp")
    return _ALIAS_PREFIX + tool if reserved else tool


def essential_tools(tools: list[Json]) -> list[Json]:
    """The tools whose change is worth a new thread, as a resumed one keeps its first list.

    Soba's `ask_user` is not: it comes and goes with the terminal. Nor is its `task`.
    """
    optional = (ASK_USER_DESCRIPTION, TASK_DESCRIPTION)
    return [tool for tool in tools if not tool["description"].startswith(optional)]


def from_codex_name(name: str) -> str:
    """The app's own name for the tool that Codex calls `name`."""
    tool = name.removeprefix(_ALIAS_PREFIX)
    return tool if to_codex_name(tool) == name else name
