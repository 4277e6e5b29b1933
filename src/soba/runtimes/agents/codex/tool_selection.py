"""Applying `builtin_tools` to Codex's own tools."""

import re

from soba.core.builtin_tools import ToolSelection
from soba.core.errors import ToolRefused
from soba.runtimes.agents.codex.rpc import Json

_SWITCHES = {
    "bash": "features.shell_tool",
    "read": "features.view_image",
    "plan": "tools.update_plan.enabled",
}
_WITHOUT_COUNTERPART = ("features.image_generation", "features.sleep_tool")
_DESCRIPTIONS_OF_FILES = (
    "include_environment_context",
    "include_permissions_instructions",
    "skills.include_instructions",
)
_REMOVES_FILE = re.compile(r"\*\*\* (?:Delete File|Move to):")


def selection_settings(selection: ToolSelection) -> Json:
    """The thread's settings that turn off the tools that are not selected."""
    if not selection.is_narrowed:
        return {}
    off = [switch for tool, switch in _SWITCHES.items() if tool not in selection]
    if not selection.has_file_tools:
        off += _DESCRIPTIONS_OF_FILES
    settings: Json = dict.fromkeys([*off, *_WITHOUT_COUNTERPART], False)
    if "web_search" not in selection:
        settings["web_search"] = "disabled"
    return settings


def selection_note(selection: ToolSelection) -> str:
    """What the model must know, as Codex's own prompt assumes a shell and `apply_patch`."""
    sentences = []
    if selection.has_file_tools and "bash" not in selection:
        sentences.append("You have no shell in this session: use the tools that you are offered.")
    if "edit" not in selection:
        limit = "may not delete or move files" if "write" in selection else "is turned off"
        sentences.append(f"apply_patch {limit}.")
    return " ".join(sentences)


def refuse_unselected_patch(selection: ToolSelection, patch: str) -> None:
    """Raise ToolError if a patch does more than the selected tools can. No setting hides it."""
    if "edit" in selection:
        return
    if "write" not in selection:
        raise ToolRefused("Not run: this session has no tool that changes files.")
    if _REMOVES_FILE.search(patch):
        raise ToolRefused("Not run: this session may write files, but not delete or move them.")
