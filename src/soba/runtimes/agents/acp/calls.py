"""One of an ACP agent's tool calls, as its updates have described it so far."""

import os
import re
import shlex
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from soba.core.formatting import one_line

Json = dict[str, Any]

MCP_SERVER_NAME = "soba"
EDIT_KINDS = ("edit", "delete", "move")
_PATH_ARGUMENTS = ("file_path", "filePath", "filepath", "path")
_PATCHED_PATH = r"(?m)^\s*\*\*\* (?:(?:Add|Update|Delete) File|Move to):(.+)"
_CLAUDE_CODE_ARGUMENTS = {
    "oldString": "old_string",
    "newString": "new_string",
    "old": "old_string",
    "new": "new_string",
    "replaceAll": "replace_all",
}
_MAX_NAME_CHARACTERS = 60


class FileDiff(Struct, frozen=True):
    """A file's text, or a part of it, before and after an edit."""

    path: str
    old: str
    new: str


def new_call_id() -> str:
    """Make an id for Soba's events and log. An agent's own ids can repeat, or be very long."""
    return f"call_{os.urandom(8).hex()}"


class AcpCall(Struct):
    """A call's fields, and how far it has come through Soba's tool pipeline."""

    id: str
    soba_id: str = field(default_factory=new_call_id)
    name: str = ""
    """The tool's name. Most agents give none, and start with it as the title."""
    title: str = ""
    kind: str = "other"
    status: str = "pending"
    arguments: Json = {}
    locations: list[str] = []
    text: str = ""
    output: str = ""
    """What has been reported of a running command's output."""
    diffs: list[FileDiff] = []
    exit_code: int | None = None
    is_announced: bool = False
    is_checked: bool = False
    """Soba has held it for the hooks and the policy."""
    is_allowed: bool = False
    has_shell: bool = False
    """Its command has come to the command gate."""

    def update(self, fields: Json) -> None:
        """Take the fields of an update. The first diffs stay, as later ones can be fragments."""
        self.title = str(fields.get("title") or self.title)
        self.name = self.name or str(fields.get("name") or self.title)
        self.status = fields.get("status") or self.status
        if fields.get("kind") not in (None, "other"):
            self.kind = fields["kind"]
        if isinstance(arguments := fields.get("rawInput"), dict):
            self.arguments |= arguments
        self.locations += [str(one["path"]) for one in fields.get("locations") or ()]
        if (content := fields.get("content")) is not None:
            blocks = (item["content"] for item in content if item.get("type") == "content")
            self.text = "\n".join(block.get("text", f"[{block.get('type')}]") for block in blocks)
            self.diffs = self.diffs or [
                FileDiff(str(item["path"]), item.get("oldText") or "", item.get("newText") or "")
                for item in content
                if item.get("type") == "diff"
            ]
        match fields.get("rawOutput"):
            case {"exit_code": int(code)} | {"exitCode": int(code)}:
                self.exit_code = code
            case {"metadata": {"exit": int(code)}}:
                self.exit_code = code

    @property
    def is_over(self) -> bool:
        """Whether the agent has reported its end."""
        return self.status in ("completed", "failed")

    @property
    def paths(self) -> list[str]:
        """Every path that the call names, in any of the places where agents put one."""
        named = (self.arguments.get(name) for name in _PATH_ARGUMENTS)
        patch = self.arguments.get("patchText") or self.arguments.get("patch") or ""
        patched = (path.strip() for path in re.findall(_PATCHED_PATH, str(patch)))
        # For a patch, opencode's `filepath` is a list with commas.
        found = [*(patched if patch else named), *self.locations, *(d.path for d in self.diffs)]
        return list(dict.fromkeys(path for path in found if path and isinstance(path, str)))

    @property
    def command(self) -> str | None:
        """The command that it runs, if its arguments have one. A title may be cut short."""
        match self.arguments.get("command") or self.arguments.get("cmd"):
            case str(command):
                return command
            case list(words):
                return shlex.join(map(str, words))
        return None

    def command_from(self, root: Path) -> str | None:
        """The command as it would be typed in `root`, where the user's rules assume it starts."""
        folder = str(self.arguments.get("workdir") or self.arguments.get("cwd") or ".")
        if self.command is None or os.path.normpath(root / folder) == str(root):
            return self.command
        return f"cd {shlex.quote(folder)} && {self.command}"

    def is_of_soba_tool(self, names: list[str]) -> bool:
        """Whether it calls one of these tools of Soba's MCP server, in any agent's spelling."""
        server = MCP_SERVER_NAME
        spelled = re.fullmatch(rf"(?:mcp_+)?{server}(?:__|[_./])(\S+)", self.name)
        return self.kind == "other" and bool(spelled and spelled[1] in names)

    def as_claude_code_call(self, root: Path) -> tuple[str, Json]:
        """Its name and arguments as Claude Code would have them, which hooks and rules go by."""
        arguments = {
            _CLAUDE_CODE_ARGUMENTS.get(name, name): value
            for name, value in self.arguments.items()
            if name not in (*_PATH_ARGUMENTS, "diff")
        }
        path = next(iter(self.paths), None)
        if self.kind == "execute" and (command := self.command_from(root)):
            return "Bash", {"command": command}
        if self.kind == "read" and path:
            return "Read", arguments | {"file_path": path}
        if self.kind == "search":
            name = "Glob" if re.search("glob|list", self.name) else "Grep"
            return name, {"pattern": self.title} | arguments | ({"path": path} if path else {})
        if self.kind in EDIT_KINDS and path:
            return self.as_edit_of(path, arguments)
        if self.kind == "fetch":
            return "WebSearch" if "search" in self.name else "WebFetch", self._or_title(arguments)
        name = re.sub(r"[^\w-]+", "_", one_line(self.name, _MAX_NAME_CHARACTERS), flags=re.ASCII)
        return name or "tool", self._or_title(self.arguments)

    def as_edit_of(self, path: str, arguments: Json) -> tuple[str, Json]:
        """Its part for one file, as Claude Code's `Edit` or `Write`."""
        if "old_string" not in arguments and "content" not in arguments:
            diffs = [one for one in self.diffs if one.path == path] or self.diffs
            old, new = "\n".join(d.old for d in diffs), "\n".join(d.new for d in diffs)
            is_write = "write" in self.name or (diffs and not old)
            texts = {"content": new} if is_write else {"old_string": old, "new_string": new}
            arguments = arguments | texts
        return "Edit" if "old_string" in arguments else "Write", arguments | {"file_path": path}

    def _or_title(self, arguments: Json) -> Json:
        return dict(arguments) or {"title": self.title}
