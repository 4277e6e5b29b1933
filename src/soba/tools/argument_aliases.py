"""Translating other agents' arguments for the built-in tools, where they can mean only one thing.

Whatever is left unknown stays in the call, so that the tool refuses it and lists its fields.
"""

import re
from collections.abc import Callable
from typing import Any

from soba.core.tool_arguments import Schema, as_json_text, fit_to_schema

Arguments = dict[str, Any]

# Each field's other names, in snake_case. A tool takes only those of the fields that it has.
_ALIASES = {
    "path": "file_path filepath file filename file_name absolute_path target_file notebook_path "
    "dir_path directory",
    "offset": "start_line",
    "numbered": "line_numbers",
    "content": "contents file_text",
    "old": "old_string old_str old_text",
    "new": "new_string new_str new_text",
    "all": "replace_all",
    "patch": "input patch_text",
    "pattern": "regex until wait_for",
    "glob": "include",
    "context": "-C context_lines",
    "ignore_case": "-i case_insensitive",
    "files_only": "-l files_with_matches",
    "command": "cmd",
    "background": "run_in_background is_background",
    "url": "uri link href",
    "steps": "plan todos",
    "text": "step content",
    "action": "op operation",
    "id": "job job_id bash_id shell_id task_id session_id process_id",
    "input": "chars text data stdin",
    "eof": "close close_stdin",
    "prompt": "task message",
    "agent": "subagent_type agent_type agent_name subagent",
}
# What a model says about a call, for people. None of these asks for anything.
_REMARKS = ("description", "explanation", "instruction", "reason", "thought", "title")
_STATUSES = {"in_progress": "active", "completed": "done"}
_JOB_ACTIONS = {
    **dict.fromkeys(["ls", "status"], "list"),
    **dict.fromkeys(["output", "poll", "log", "logs"], "read"),
    **dict.fromkeys(["write", "input", "write_stdin", "submit"], "send"),
    **dict.fromkeys(["kill", "cancel", "terminate"], "stop"),
}
_SHELLS = ("bash", "/bin/bash")


def translate_arguments(tool: str, arguments: Arguments, schema: Schema) -> Arguments:
    """Return a built-in tool's arguments under the names, and with the types, of its `schema`."""
    arguments = fit_to_schema(_translate_object(arguments, schema), schema)
    for name, field in schema["properties"].items():
        items, value = field.get("items", {}), arguments.get(name)
        if "properties" in items and isinstance(value, list | dict):
            listed = value if isinstance(value, list) else [value]
            arguments[name] = [
                _translate_object(item, items) if isinstance(item, dict) else item
                for item in listed
            ]
    if convert := _CONVERTERS.get(tool):
        convert(arguments)
    return arguments


def _translate_object(arguments: Arguments, schema: Schema) -> Arguments:
    fields = schema["properties"]
    result = {name: value for name, value in arguments.items() if name in fields}
    for name, value in arguments.items():
        if name in fields or value is None:
            continue
        # The case of a flag is its meaning: grep's `-L` is the opposite of `-l`.
        snake = name if name[:1] == "-" else re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
        field = next((f for f in fields if snake in (f, *_ALIASES.get(f, "").split())), None)
        if field and result.get(field) in (None, value):
            result[field] = value
        elif snake not in _REMARKS:  # such as a second, different value for one field
            result[name] = value
    for name, value in result.items():
        # A float or a boolean has several spellings, but a whole number has one.
        if type(value) is int and name in fields and fields[name]["type"] == "string":
            result[name] = value if name == "escalate" else str(value)
    return result


def _convert_read(arguments: Arguments) -> None:
    match arguments:
        case {"end_line": int(last)} if arguments.get("limit") is None:
            first = arguments.get("offset") or 1
            if isinstance(first, int) and last >= first:
                del arguments["end_line"]
                arguments["limit"] = last - first + 1


def _convert_write(arguments: Arguments) -> None:
    content, is_json = arguments.get("content"), str(arguments.get("path")).endswith(".json")
    # In another file, a list of strings may be its lines.
    if isinstance(content, dict) or (is_json and isinstance(content, list)):
        arguments["content"] = f"{as_json_text(content)}\n"


def _convert_edit(arguments: Arguments) -> None:
    edits = arguments.get("edits")
    for edit in edits if isinstance(edits, list) else ():
        for name in ("path", "file_path"):
            if isinstance(edit, dict) and name in edit and edit[name] == arguments.get("path"):
                del edit[name]


def _convert_search(arguments: Arguments) -> None:
    if isinstance(arguments.get("-n"), bool):  # lines are always numbered
        del arguments["-n"]
    if arguments.get("output_mode") in ("content", "files_with_matches"):
        _move(arguments, "output_mode", "files_only", arguments["output_mode"] != "content")
    if isinstance(arguments.get("case_sensitive"), bool):
        _move(arguments, "case_sensitive", "ignore_case", not arguments["case_sensitive"])


def _convert_bash(arguments: Arguments) -> None:
    match arguments.get("command"):
        case [shell, "-c" | "-lc", str(script)] if shell in _SHELLS:
            arguments["command"] = script
    if isinstance(milliseconds := arguments.get("timeout_ms"), int) and 0 <= milliseconds < 1e15:
        _move(arguments, "timeout_ms", "timeout", milliseconds / 1000)
    for name in ("workdir", "cwd"):
        if arguments.get(name) in (".", "./", ""):
            del arguments[name]


def _convert_jobs(arguments: Arguments) -> None:
    for name in ("timeout_ms", "yield_time_ms"):
        if isinstance(milliseconds := arguments.get(name), int) and 0 <= milliseconds < 1e15:
            _move(arguments, name, "timeout", milliseconds / 1000)
    if found := re.fullmatch(r"(?i)(?:job[ _-]?|[%#])?([0-9]{1,9})", str(arguments.get("id"))):
        arguments["id"] = int(found[1])
    block = arguments.pop("block") if isinstance(arguments.get("block"), bool) else False
    action, text = arguments.get("action"), arguments.get("input")
    if isinstance(action, str):
        action = _JOB_ACTIONS.get(action.lower(), action.lower())
    elif action is None and (text or arguments.get("eof")):
        action = "send"
    elif action is None and (arguments.get("pattern") or arguments.get("timeout")):
        action = "wait"
    elif action is None:
        action = "read" if block or "id" in arguments else "list"
    if action == "read" and block:
        action = "wait"
    # Agents that give a job a terminal send Ctrl-C and Ctrl-D.
    if action == "send" and text == "\x03":
        action = "stop"
        del arguments["input"]
    elif action == "send" and isinstance(text, str) and text.endswith("\x04"):
        arguments |= {"input": text[:-1], "eof": True}
    arguments["action"] = action


def _convert_plan(arguments: Arguments) -> None:
    steps = arguments.get("steps")
    for step in steps if isinstance(steps, list) else ():
        if isinstance(step, dict) and isinstance(status := step.get("status"), str):
            step["status"] = _STATUSES.get(status, status)


def _convert_web_fetch(arguments: Arguments) -> None:
    _convert_read(arguments)
    # Elsewhere a second model answers this from the page. Here the model reads the page itself.
    arguments.pop("prompt", None)
    if arguments.get("format") in ("markdown", "text"):
        del arguments["format"]
    match arguments.get("urls"):
        case [str(url)]:
            _move(arguments, "urls", "url", url)


def _move(arguments: Arguments, name: str, field: str, value: object) -> None:
    """Replace `name` by `field`, unless that already has another value."""
    if arguments.get(field) in (None, value):
        del arguments[name]
        arguments[field] = value


_CONVERTERS: dict[str, Callable[[Arguments], None]] = {
    "read": _convert_read,
    "write": _convert_write,
    "edit": _convert_edit,
    "search": _convert_search,
    "bash": _convert_bash,
    "jobs": _convert_jobs,
    "plan": _convert_plan,
    "web_fetch": _convert_web_fetch,
}
