"""The names of Soba's own tools, and the selection of them that a session has."""

from collections.abc import Iterable

FILE_TOOLS = ("read", "search", "write", "edit", "apply_patch", "bash")
TASK = "task"
TASK_DESCRIPTION = (
    "Hand a self-contained job to a sub-agent. It sees none of this conversation, and you get only "
    "its answer. Use it sparingly: it costs more than doing the work yourself, and pays only for "
    "long jobs such as a wide search, or where an agent's description asks for it. Agents:"
)
"""The start of the tool's description, which a list of the sub-agents follows."""
BUILTIN_TOOLS = (*FILE_TOOLS, "jobs", "plan", "web_fetch", "web_search", "ask_user", "recall", TASK)
EDIT_TOOLS = frozenset({"edit", "apply_patch"})


class ToolSelection:
    """The built-in tools that `builtin_tools` leaves. The mode and the grant may allow fewer."""

    def __init__(self, names: Iterable[str] | None = None) -> None:
        """With None, every tool is selected."""
        self.is_narrowed = names is not None
        self._names = frozenset(BUILTIN_TOOLS if names is None else names)
        if self._names & EDIT_TOOLS:  # a model has one of the two, and the app cannot know which
            self._names |= EDIT_TOOLS

    def __contains__(self, name: str) -> bool:
        return name in self._names

    @property
    def has_file_tools(self) -> bool:
        """Whether any of the tools reaches the workspace."""
        return not self._names.isdisjoint(FILE_TOOLS)
