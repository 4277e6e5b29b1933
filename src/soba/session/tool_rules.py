"""The entries of a skill's `disallowed-tools`, matched against the calls of every runtime."""

import os
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

from soba.core.errors import ToolError
from soba.sandbox.workspace import Workspace
from soba.system.files import resolve_path
from soba.tools.search.globs import Globs

# Soba's and Codex's tools, by Claude Code's names for them, all as `_fold` spells them.
_SAME_TOOLS = {
    "execcommand": ("bash",),
    "applypatch": ("edit", "write"),
    "multiedit": ("edit",),
    "search": ("grep", "glob"),
    "plan": ("todowrite",),
    "task": ("agent",),
}
_EDITING_TOOLS = ("edit", "write", "notebookedit")
_RULE = re.compile(r"([\w*.-]+)(?:\((.*)\))?", re.DOTALL)
_PATCH_HEADER = re.compile(r"\*\*\* (Add File|Update File|Delete File|Move to): (.+)")
_MAX_GLOBS = 50


class CallFacts(Struct, frozen=True):
    """What a call does, in terms that do not depend on the runtime."""

    tools: tuple[str, ...]
    """Its own name, and Claude Code's for it, as `_fold` spells them."""
    paths: tuple[Path, ...] = ()
    command: str = ""
    url: str = ""


class ToolRule(Struct, frozen=True):
    """One entry, such as `Write` or `Bash(git push *)`."""

    text: str
    tools: tuple[str, ...]
    """Globs for the names in `CallFacts.tools`."""
    specifier: str = ""

    def covers(self, call: CallFacts, folders: Sequence[Path]) -> bool:
        """Whether the rule forbids `call`. A relative path in it starts from each of `folders`."""
        if not any(fnmatchcase(name, tool) for name in call.tools for tool in self.tools):
            return False
        if not self.specifier:
            return True
        if self.tools == ("bash",):
            return _may_run(call.command, self.specifier)
        if self.tools == ("webfetch",):
            return _is_in_domain(call.url, self.specifier)
        return matches_any(call.paths, [self.specifier], folders)

    def removes(self, tool: str) -> bool:
        """Whether the rule forbids every call of a tool."""
        return not self.specifier and any(fnmatchcase(_fold(tool), one) for one in self.tools)


def parse_rule(text: str) -> ToolRule:
    """Parse an entry. Raises ValueError, with the rest of a sentence, unless it can be enforced."""
    if not (found := _RULE.fullmatch(text)):
        raise ValueError(f"has `{text}`, which is not a tool's name or a rule")
    name, specifier = _fold(found[1]), (found[2] or "").strip()
    tools = _SAME_TOOLS.get(name, (name,))
    if name.startswith("mcp__") and name.count("__") == 1:
        tools = (name, f"{name}__*")
    if specifier in ("", "*", "**"):
        return ToolRule(text, tools)
    if tools == ("bash",):
        return ToolRule(text, tools, " ".join(re.sub(r":\*$", " *", specifier).split()))
    if tools == ("webfetch",) and specifier.startswith("domain:"):
        return ToolRule(text, tools, specifier.removeprefix("domain:").strip().lower())
    if tools[0] in _EDITING_TOOLS:
        validate_globs([specifier])
        return ToolRule(text, _EDITING_TOOLS, specifier)
    if name in ("agent", "task", "skill"):  # the tool is refused whatever its argument
        return ToolRule(text, tools)
    advice = " To keep a file from being read, use denyPaths" if name == "read" else ""
    raise ValueError(f"has `{text}`, which Soba cannot enforce.{advice}".removesuffix("."))


def describe_call(name: str, arguments: dict[str, Any], workspace: Workspace) -> CallFacts:
    """Describe a call of one of Soba's tools, Claude Code's or Codex's."""

    def text(*keys: str) -> str:
        return next((value for key in keys if isinstance(value := arguments.get(key), str)), "")

    name, command = _fold(name), ""
    tools, paths = _SAME_TOOLS.get(name, ()), [text("path", "file_path", "notebook_path")]
    if name in ("bash", "execcommand"):
        command = text("command")
    elif name == "jobs" and (command := text("input")):
        tools = ("bash",)
    elif name == "search":
        tools = ("grep",) if text("pattern") else ("glob",)
    # Codex applies a patch in a here-document itself.
    if name == "applypatch" or (name == "execcommand" and "apply_patch" in command):
        headers = _PATCH_HEADER.findall(text("patch", "command"))
        tools = tuple("write" if action == "Add File" else "edit" for action, _ in headers)
        tools += ("bash",) if command else ()
        paths = [path.strip() for _, path in headers]
    return CallFacts((name, *tools), locate_all(paths, workspace), command, text("url"))


def locate_all(paths: Iterable[str], workspace: Workspace) -> tuple[Path, ...]:
    """Make the model's paths absolute, each both with its links followed and as it is spelled."""
    absolute = [workspace.absolute(path) for path in paths if path.isprintable() and path]
    spellings = (resolve_path, os.path.normpath)
    return tuple(dict.fromkeys(Path(spell(path)) for path in absolute for spell in spellings))


def validate_globs(globs: Sequence[str]) -> None:
    """Raise ValueError, with the rest of a sentence, unless `matches_any` can match `globs`."""
    if len(globs) > _MAX_GLOBS:
        raise ValueError(f"has over {_MAX_GLOBS} patterns")
    for glob in globs:
        if ".." in glob.split("/"):
            raise ValueError(f"has `..` in `{glob}`. Start from the project, from ~/ or from //")
        try:
            Globs(glob, Path("/"), Path("/"))
        except ToolError:
            raise ValueError("has a pattern that is too long, or has too many choices") from None


def matches_any(paths: Sequence[Path], globs: Sequence[str], folders: Sequence[Path]) -> bool:
    """Whether one of `paths` matches one of `globs`, and none of those that start with `!`.

    As in Claude Code, a glob is absolute if it starts with `//` or `~/`.
    """

    def matches(path: Path, glob: str) -> bool:
        is_absolute = glob.startswith(("//", "~/"))
        glob = f"{resolve_path('~')}{glob[1:]}" if glob.startswith("~/") else glob
        return any(
            Globs(glob, folder, folder).selects(str(path.relative_to(folder)))
            for folder in ([Path("/")] if is_absolute else folders)
            if path.is_relative_to(folder)
        )

    included = [glob for glob in globs if not glob.startswith("!")] or ["**"]
    excluded = [glob[1:] for glob in globs if glob.startswith("!")]
    return any(
        any(matches(path, glob) for glob in included)
        and not any(matches(path, glob) for glob in excluded)
        for path in paths
    )


def _fold(name: str) -> str:
    """Spell `WebFetch` and `web_fetch` alike."""
    name = name.lower()
    return name if name.startswith("mcp_") else name.replace("_", "")


def _may_run(command: str, pattern: str) -> bool:
    """Whether a command line may run a command that `pattern` matches."""
    from soba.policy.command_rules import possible_commands

    # Only `*` is a wildcard, and `git push *` also matches `git push`.
    pattern = re.sub(r"[?[]", r"[\g<0>]", pattern)
    program, space, rest = pattern.partition(" ")
    pattern = program.rpartition("/")[2] + space + rest
    start = pattern.partition("*")[0]
    for words in possible_commands(command):
        line = " ".join("\0" if word is None else word for word in words)
        if fnmatchcase(line, pattern) or fnmatchcase(line, pattern.removesuffix(" *")):
            return True
        known, unknown, _ = line.partition("\0")
        if unknown and (start.startswith(known) or known.startswith(start)):
            return True
    return False


def _is_in_domain(url: str, domain: str) -> bool:
    try:
        host = (urlsplit(url.strip() if "//" in url else f"//{url.strip()}").hostname or "").lower()
    except ValueError:
        return True
    return any(fnmatchcase(host.rstrip("."), glob) for glob in (domain, f"*.{domain}"))
