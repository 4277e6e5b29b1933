"""Working out which files and folders a tool call has touched, under any runtime."""

import itertools
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from soba.core.errors import ToolError
from soba.core.messages import AssistantMessage, Message, ToolEffect, ToolMessage
from soba.sandbox.workspace import Workspace

# Soba's, Claude Code's and Codex's. The `path` of an app's or a server's tool may mean anything.
_FILE_TOOLS = frozenset(
    {"read", "write", "edit", "search", "apply_patch", "view_image"}
    | {"Read", "Write", "Edit", "NotebookEdit", "Glob", "Grep"}
)
_AGENT_SHELLS = ("Bash", "exec_command")
_PATH_ARGUMENTS = ("path", "file_path", "notebook_path", "dir_path", "directory")
_MAX_CHANGED = 1000
_MAX_COMMAND_LENGTH = 4096
_MAX_WORDS = 100


def paths_of_call(
    name: str, arguments: dict[str, Any], effect: ToolEffect | None, workspace: Workspace
) -> list[str]:
    """List the absolute paths that a call has named, read or changed, with links resolved."""
    root, effect = str(workspace.root), effect or ToolEffect()
    named = [arguments.get(key) for key in _PATH_ARGUMENTS] if name in _FILE_TOOLS else []
    command = arguments.get("command") if name in _AGENT_SHELLS else None
    if isinstance(command := effect.command or command, str):
        named += _paths_in_command(command, root)
    usable = (path for path in named if isinstance(path, str) and _is_file_name(path))
    recorded = filter(None, [effect.read, *effect.changed[:_MAX_CHANGED]])
    paths = []
    for path in dict.fromkeys(usable):
        with suppress(ToolError):
            paths.append(str(workspace.locate(path)))
    return [*paths, *(os.path.normpath(os.path.join(root, path)) for path in recorded)]


def paths_of_last_turn(messages: Sequence[Message], workspace: Workspace) -> list[str]:
    """List the paths that the calls in the model's latest reply have touched."""
    effects: dict[str, ToolEffect | None] = {}
    paths: list[str] = []
    for message in reversed(messages):
        if isinstance(message, ToolMessage):
            effects[message.call_id] = message.effect
        elif isinstance(message, AssistantMessage):
            for call in message.calls:
                effect, arguments = effects.get(call.id), {}
                if not effect and call.name in _FILE_TOOLS:
                    with suppress(ValueError, RecursionError):
                        arguments = msgspec.json.decode(call.arguments, type=dict[str, Any])
                paths += paths_of_call(call.name, arguments, effect, workspace)
            break
    return paths


def _paths_in_command(command: str, folder: str) -> Iterator[str]:
    """Yield the words of a command that name something that exists, following each `cd`."""
    previous = ";"
    for word in itertools.islice(_words(command[:_MAX_COMMAND_LENGTH]), _MAX_WORDS):
        path = os.path.join(folder, word.rpartition("=")[2] if word.startswith("-") else word)
        is_program = previous in (";", "&&", "||", "|", "(") and "/" not in word
        if not is_program and os.path.lexists(path):
            yield path
            folder = path if previous == "cd" else folder
        elif "/" in word and os.path.isdir(parent := os.path.dirname(path.partition("*")[0])):
            yield parent
        previous = word


def _words(command: str) -> Iterator[str]:
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    with suppress(ValueError):  # a quote is left open, as in a here-document
        yield from lexer


def _is_file_name(path: str) -> bool:
    try:
        return 0 < len(encoded := os.fsencode(path)) < 4096 and b"\0" not in encoded
    except UnicodeError:
        return False
