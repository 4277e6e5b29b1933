"""Telling whether one of the user's own hooks or servers runs code that is in the project.

The model can edit such code. This judges by the command's words, so it cannot be sure.
"""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

Verdict = Literal["yes", "maybe", "no"]

_PROJECT_FOLDER = re.compile(
    r"\$\{(?:CLAUDE_PROJECT_DIR|workspaceFolder|PWD)(?::-[^}]{0,99})?\}|\$(?:CLAUDE_PROJECT_DIR|PWD)\b"
    r"|\$\((?:git rev-parse --show-toplevel[^)]{0,99}|pwd)\)"
)
_AGENT_FILES = re.compile(r"(~|HOME\}?\"?|/(home|Users)/[^/]+|/root)/\.(claude|codex)/")
_SCRIPT = re.compile(r"[\w.][^\s:]*\.(sh|bash|zsh|py|[cm]?[jt]s|rb|pl|php|lua|jar)")
_INTERPRETER = re.compile(
    r"(python|node|tsx|ts-node|bun|deno|ruby|perl|php|lua|java|(ba|da|z)?sh|source|\.|uv|npx)[\d.]*"
)
# These run the project's own scripts, build files or packages.
_PROJECT_TOOL = re.compile(
    r"(npm|pnpm|yarn|bun|deno|uv|poetry|pipenv|pdm|hatch|pixi|cargo|go|dotnet|bundle|composer)"
    r" (run|exec|start|test|task)\b|(make|just|task|rake|mix|mvn|gradle|yarn)( |$)|python[\d.]* -m "
)
# A program that runs another, or one of its options, numbers or variables.
_WRAPPER_WORD = re.compile(
    r"(/usr/bin/)?(env|exec|command|nice|nohup|time|timeout|xargs)|-.*|[\d.]+[sm]|\d+|\{\}|\w+=.*"
)
_FINDS_PROJECT_CODE = ("npx", "bunx", "pnpm", "pytest", "tox", "pre-commit", "eslint", "prettier")
_LAUNCHERS = ("npx", "bunx", "uvx", "pipx", "docker", "podman")


def hook_runs_project_code(command: str) -> Verdict:
    """Judge a hook's shell command, which starts in the workspace."""
    commands = list(_simple_commands(_PROJECT_FOLDER.sub(".", command)))
    if any(map(_runs_relative_script, commands)):
        # The sandbox hides the other agents' folders, and after `cd` a path may lead anywhere.
        moves = any(words[0] in ("cd", "pushd") and words[1:] != ["."] for words in commands)
        return "maybe" if moves or _AGENT_FILES.search(command) else "yes"
    uses_tool = any(_is_project_tool(one) or one[0] in _FINDS_PROJECT_CODE for one in commands)
    return "maybe" if uses_tool else "no"


def server_runs_project_code(
    words: Sequence[str], cwd: str | None, project: Path | None
) -> Verdict:
    """Judge a server's command line. `project` is None for a server of every folder."""

    def relative(word: str) -> str:
        word = _PROJECT_FOLDER.sub(".", word)
        path = Path(os.path.expanduser(word))
        return (
            f"./{path.relative_to(project)}" if project and path.is_relative_to(project) else word
        )

    # A project's path can also be the value in `--option=value`.
    words = [relative(word.rpartition("=")[2] if word[:1] == "-" else word) for word in words]
    if cwd and not _is_relative(relative(cwd)):
        return "maybe" if project and any(word.startswith("./") for word in words) else "no"
    if _runs_relative_script(words):
        return "yes"
    names_folder = any(word == "." or word.startswith("./") for word in words[1:])
    if _is_project_tool(words) and (project or cwd or names_folder):
        return "yes"
    if names_folder and _INTERPRETER.fullmatch(words[0]) and words[0] not in _LAUNCHERS:
        return "yes"
    return "maybe" if cwd or names_folder else "no"


def _simple_commands(line: str) -> Iterator[list[str]]:
    """Yield the words of each command in a line, without its wrappers. An unknown word is `?`."""
    from soba.policy.shell_parser import parse

    for parsed in parse(line).commands:
        words = [word or "?" for word in parsed]
        while words and _WRAPPER_WORD.fullmatch(words[0]):
            del words[0]
        match words:
            case [shell, "-c" | "-lc" | "-ec", script, *_] if shell.endswith("sh"):
                yield from _simple_commands(script)
            case [_, *_]:
                yield words


def _runs_relative_script(words: Sequence[str]) -> bool:
    if "/" in words[0] and _is_relative(words[0]):
        return True
    if not _INTERPRETER.fullmatch(os.path.basename(words[0])):
        return False
    for word in words[1:]:
        if word in ("-c", "-e", "-m") or not _is_relative(word):
            return False  # what follows is data for code that is elsewhere
        if _SCRIPT.fullmatch(word) or (word.startswith(".") and "/" in word and words[0] != "npx"):
            return True
    return False


def _is_project_tool(words: Sequence[str]) -> bool:
    program = os.path.basename(words[0])
    return bool(_PROJECT_TOOL.match(" ".join([program, *words[1:3]])))


def _is_relative(word: str) -> bool:
    return not word.startswith(("/", "~", "$", "?"))
