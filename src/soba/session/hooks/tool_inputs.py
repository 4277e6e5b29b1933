"""A call of any runtime as hooks see it: with Claude Code's names for tools and arguments."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import Struct

from soba.core.builtin_tools import TASK_DESCRIPTION
from soba.core.errors import ToolError
from soba.engine.user_hooks import HookedCall
from soba.sandbox.workspace import Workspace
from soba.tools.built_in import OfferedTool
from soba.tools.files.patch_parser import FilePatch, named_paths, parse_patch
from soba.tools.shell import BashTool

Json = dict[str, Any]

_FILE = {"path": "file_path"}
_EDIT = {"old": "old_string", "new": "new_string", "all": "replace_all"}
_GREP = {"context": "-C", "ignore_case": "-i"}
_STATUSES = {"active": "in_progress", "done": "completed"}
# Each of these tools has every call authorized before the call does anything.
_AUTHORIZED_BUILT_IN = ("bash", "write", "edit", "apply_patch")
_AUTHORIZED_OF_AGENTS = ("Bash", "Write", "Edit", "NotebookEdit", "exec_command")


class ToolInput(Struct, frozen=True):
    """A call, or one file's part of a patch, as a hook gets it."""

    name: str
    fields: Json
    restore: Callable[[Json], Json | None] = lambda fields: None
    """Turns new `fields` into the call's own arguments, or into None if they cannot apply."""
    removes_file: bool = False

    def for_matcher(self, matcher: str) -> "ToolInput":
        """Several edits of a file are one `Edit`, which every guard knows, unless it asks."""
        if self.name != "Edit" or "edits" not in self.fields or "MultiEdit" not in matcher:
            return self
        fields = {name: self.fields.get(name) for name in ("file_path", "edits")}
        return ToolInput("MultiEdit", fields, lambda new: self.restore(self.fields | new))


def is_built_in(call: HookedCall) -> bool:
    """Whether a call is of one of Soba's own tools, and not of an app's by the same name."""
    return isinstance(call.tool, OfferedTool | BashTool)


def is_always_authorized(call: HookedCall) -> bool:
    """Whether the policy is sure to see a call before it does anything."""
    if is_built_in(call):
        return call.name in _AUTHORIZED_BUILT_IN or _is_job_input(call)
    return not call.tool and call.name in _AUTHORIZED_OF_AGENTS


def tool_inputs(call: HookedCall, workspace: Workspace) -> list[ToolInput]:
    """Describe a call for hooks. A patch gives one input for each of its files."""

    def absolute(path: Any) -> Any:
        if not isinstance(path, str) or "\0" in path:
            return path  # the tool refuses it
        # Agents trim a path and drop `..` before they follow links. Soba's own tools do not.
        whole = workspace.absolute(workspace.expand_tmpdir(path) if call.tool else path.strip())
        before, dots, after = whole.rpartition("/../") if call.tool else ("", "", whole)
        if dots:
            with suppress(ToolError):  # the tool cannot follow it either
                whole = f"{workspace.locate(before + dots)}/{after}"
        return os.path.normpath(whole)

    if call.tool and call.tool.spec.description.startswith(TASK_DESCRIPTION):  # not an app's `task`
        return [_renamed("Agent", call.arguments, {"agent": "subagent_type"})]
    if call.tool and not is_built_in(call):
        return [ToolInput(call.name, call.arguments, dict)]
    if call.name == "apply_patch":
        patch = call.arguments.get("patch" if call.tool else "command")
        inputs = _patch_inputs(patch) if isinstance(patch, str) else []
    else:
        inputs = [_built_in_input(call) if call.tool else _agent_input(call)]
    for one in inputs:
        for name in one.fields.keys() & {"file_path", "notebook_path", "path"}:
            one.fields[name] = absolute(one.fields[name])
    return inputs


def _agent_input(call: HookedCall) -> ToolInput:
    arguments = dict(call.arguments)
    match call.name:
        case "exec_command":
            return ToolInput("Bash", arguments, lambda new: {"command": new["command"]})
        case "view_image":
            return _renamed("Read", arguments, _FILE)
        case "update_plan":
            return ToolInput("TodoWrite", _todos(arguments.get("plan"), "step"))
        case "Edit":
            return ToolInput("Edit", {"replace_all": False} | arguments, dict)
    return ToolInput(call.name, arguments, dict)


def _built_in_input(call: HookedCall) -> ToolInput:
    arguments = {name: value for name, value in call.arguments.items() if value is not None}
    match call.name:
        case "bash":
            return _command_input(arguments)
        case "jobs" if _is_job_input(call):
            fields = {"command": arguments.get("input", "")}
            return ToolInput("Bash", fields, lambda new: arguments | {"input": new["command"]})
        case "read" | "write":
            return _renamed(call.name.title(), arguments, _FILE)
        case "edit" if (edits := arguments.get("edits")) and isinstance(edits, list):
            edits = [_rename(edit, _EDIT) for edit in edits if isinstance(edit, dict)]
            return _edits_input(arguments.get("path"), edits)
        case "edit":
            arguments.pop("edits", None)
            return _renamed("Edit", {"all": False} | arguments, _FILE | _EDIT)
        case "search" if arguments.get("pattern"):
            mode = "files_with_matches" if arguments.pop("files_only", False) else "content"
            return _renamed("Grep", arguments | {"output_mode": mode}, _GREP)
        case "search":
            arguments.pop("pattern", None)
            return _renamed("Glob", {"glob": "**/*"} | arguments, {"glob": "pattern"})
        case "web_fetch":
            return ToolInput("WebFetch", {"prompt": ""} | arguments, dict)
        case "web_search":
            return ToolInput("WebSearch", arguments, dict)
        case "plan":
            return ToolInput("TodoWrite", _todos(arguments.get("steps"), "text"), dict)
    return ToolInput(call.name, arguments, dict)


def _is_job_input(call: HookedCall) -> bool:
    return call.name == "jobs" and call.arguments.get("action") == "send"


def _command_input(arguments: Json) -> ToolInput:
    fields = _rename(arguments, {"background": "run_in_background"})
    if isinstance(seconds := fields.get("timeout"), int | float) and abs(seconds) < 1e9:
        fields["timeout"] = round(seconds * 1000)
    if fields.pop("escalate", None):
        fields["dangerouslyDisableSandbox"] = True

    def restore(new: Json) -> Json:
        restored = {"command": new["command"], "background": new.get("run_in_background")}
        if isinstance(milliseconds := new.get("timeout"), int | float) and milliseconds < 1e12:
            restored["timeout"] = milliseconds / 1000
        # Only the model can ask to leave the sandbox. A hook can take that back.
        if new.get("dangerouslyDisableSandbox") is not False:
            restored["escalate"] = arguments.get("escalate")
        return restored

    return ToolInput("Bash", fields, restore)


def _edits_input(path: Any, edits: list[Json]) -> ToolInput:
    """One `Edit` whose texts hold all of `edits`, so that a guard which reads them misses none."""
    joined = {
        name: "\n".join(str(edit.get(name, "")) for edit in edits)
        for name in ("old_string", "new_string")
    }

    def restore(new: Json) -> Json | None:
        if joined.items() <= new.items():
            return {"path": new["file_path"], "edits": new.get("edits", edits)}
        return None

    fields = {"file_path": path, **joined, "replace_all": False}
    return ToolInput("Edit", fields | {"edits": edits}, restore)


def _patch_inputs(patch: str) -> list[ToolInput]:
    files: list[FilePatch] = []
    with suppress(ToolError):
        files = parse_patch(patch)
    parts: dict[str, list[Json]] = {}
    added, removed = set(), set()
    for file in files:
        edits = [
            {"old_string": _side(hunk.lines, "+"), "new_string": _side(hunk.lines, "-")}
            for hunk in file.hunks
        ]
        for path in dict.fromkeys(filter(None, [file.path, file.move_to])):
            parts.setdefault(path, []).extend(edits)
        if file.action == "Delete" or file.move_to:
            removed.add(file.path)
        if file.action != "Delete":
            removed.discard(file.move_to or file.path)
        if file.action == "Add":
            added.add(file.path)
    # Codex takes patches that Soba's parser refuses, and no file of one may go unseen.
    for path in named_paths(patch):
        parts.setdefault(path, [{"old_string": "", "new_string": patch}])
    inputs = []
    for path, edits in parts.items():
        if path in added:
            content = "".join(f"{edit['new_string']}\n" for edit in edits)
            name, fields = "Write", {"file_path": path, "content": content}
        else:
            name, fields = "Edit", _edits_input(path, edits).fields
        inputs.append(ToolInput(name, fields, removes_file=path in removed))
    return inputs


def _side(lines: list[str], without: str) -> str:
    return "\n".join(line[1:] for line in lines if not line.startswith(without))


def _todos(steps: Any, text_field: str) -> Json:
    todos = []
    for step in steps if isinstance(steps, list) else ():
        fields = step if isinstance(step, dict) else {text_field: step}
        text, status = fields.get(text_field), str(fields.get("status", "pending"))
        todos.append({"content": text, "status": _STATUSES.get(status, status), "activeForm": text})
    return {"todos": todos}


def _renamed(name: str, arguments: Json, names: dict[str, str]) -> ToolInput:
    back = {theirs: own for own, theirs in names.items()}
    return ToolInput(name, _rename(arguments, names), lambda new: _rename(new, back))


def _rename(arguments: Json, names: dict[str, str]) -> Json:
    return {names.get(name, name): value for name, value in arguments.items()}
