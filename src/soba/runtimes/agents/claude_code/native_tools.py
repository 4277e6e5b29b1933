"""The names of Claude Code's built-in tools by kind, and the paths in their arguments."""

from soba.core.builtin_tools import ToolSelection
from soba.policy.permissions import Permissions
from soba.runtimes.agents.claude_code.control_protocol import Json

APP_TOOL_PREFIX = "mcp__app__"
"""What Claude Code puts before the name of each tool that Soba serves to it."""
PLAN_TOOL = "TodoWrite"
EDIT_TOOLS = ("Edit", "Write", "NotebookEdit")
MUTATING_TOOLS = ("Bash", *EDIT_TOOLS)
SEARCH_TOOLS = ("Glob", "Grep")
WEB_TOOLS = ("WebFetch", "WebSearch")
PERMISSION_CHECKED_TOOLS = ("Read", *SEARCH_TOOLS, *MUTATING_TOOLS, *WEB_TOOLS)
NATIVE_TOOLS = (*PERMISSION_CHECKED_TOOLS, PLAN_TOOL)
_SOBA_NAMES = {
    "Read": "read",
    "Glob": "search",
    "Grep": "search",
    "Bash": "bash",
    "Edit": "edit",
    "NotebookEdit": "edit",
    "Write": "write",
    "WebFetch": "web_fetch",
    "WebSearch": "web_search",
    PLAN_TOOL: "plan",
}


def enabled_tools(permissions: Permissions, selection: ToolSelection) -> list[str]:
    """Return those of Claude Code's tools that are selected, and that the user's mode allows."""
    can_write = permissions.chosen_level.can_write
    selected = (tool for tool in NATIVE_TOOLS if _SOBA_NAMES[tool] in selection)
    return [tool for tool in selected if can_write or tool not in MUTATING_TOOLS]


def path_argument(arguments: Json) -> str:
    """Return the file or notebook that a call names, or an empty string."""
    return str(arguments.get("file_path") or arguments.get("notebook_path") or "")
