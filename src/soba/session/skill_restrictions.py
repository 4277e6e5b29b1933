"""Enforcing what skills and commands restrict, on the calls of every runtime."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from soba.config.home import SKILL_FILE
from soba.core.errors import DO_WITHOUT, NO_OTHER_WAY, ActionDenied
from soba.sandbox.workspace import Workspace
from soba.session.markdown_files import project_folders
from soba.session.prompt_sources import PromptSource
from soba.session.tool_rules import CallFacts, describe_call, locate_all, matches_any
from soba.system.files import resolve_path

# The tools that an agent runs without showing Soba the call first.
_UNCHECKED_TOOLS = {"claude-code": ("TodoWrite",), "codex": ("TodoWrite", "WebSearch")}
_RUNTIME_OF_TOOL = {"Read": "claude-code", "Bash": "claude-code", "exec_command": "codex"}
_PRINTS_FILE = re.compile(r"\b(awk|bat|cat|grep|head|less|more|nl|rg|sed|tail)\b")
_WORD = re.compile(r"""[^\s'"|;&<>()=]+""")
_MAX_WORDS = 100


def unenforceable_rule(source: PromptSource, runtime: str) -> str:
    """Explain why `source` cannot be used under a runtime, or return an empty string."""
    rules = source.file.rules if source.file else ()
    for tool in _UNCHECKED_TOOLS.get(runtime, ()):
        if any(rule.removes(tool) for rule in rules):
            return f"{source.shown} disallows {tool}, which Soba cannot enforce under {runtime}."
    return ""


class SkillRestrictions:
    """Follows which skills and commands are in use, and refuses the calls that they rule out.

    The model starts to use a skill by reading its file. That keeps a skill to its author's word,
    and is no security boundary: the permission mode and the sandbox are.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._folders = project_folders(workspace)
        self._watched: dict[Path, PromptSource] = {}
        """The skills that restrict something, by their resolved files."""
        self._unlocked: set[Path] = set()
        """Those of `_watched` that the user has asked for, or whose `paths` have been touched."""
        self._for_run: dict[Path, PromptSource] = {}
        self._for_block: list[PromptSource] = []

    def watch(self, skills: Sequence[PromptSource]) -> None:
        """Set the skills whose restrictions apply when the model reads them."""
        self._watched = {resolve_path(skill.path): skill for skill in skills}

    def add(self, source: PromptSource) -> None:
        """Apply the rules of a command that the user has typed, until the current run ends."""
        self._unlocked.add(target := resolve_path(source.path))
        self._for_run[target] = source

    @contextmanager
    def applying(self, source: PromptSource) -> Iterator[None]:
        """Apply such rules within a block, which the end of an earlier run does not affect."""
        self._unlocked.add(resolve_path(source.path))
        self._for_block.append(source)
        try:
            yield
        finally:
            self._for_block.remove(source)

    def run_ended(self) -> None:
        """Lift the rules of what the run was given or has read."""
        self._for_run.clear()

    def check_call(self, name: str, arguments: dict[str, Any]) -> None:
        """Raise ActionDenied if the call is ruled out, and note what it brings into use."""
        call = describe_call(name, arguments, self._workspace)
        opened = {path: one for path, one in self._watched.items() if _reads(call, path, one)}
        for source in (*self._for_block, *self._for_run.values()):
            assert source.file
            if "read" in call.tools and source in opened.values():
                continue  # it may take several pages
            for rule in source.file.rules:
                if rule.covers(call, self._folders):
                    raise ActionDenied(
                        f"The {source.kind} `{source.name}` disallows {rule.text} until the "
                        f"user's next task. {NO_OTHER_WAY}"
                    )
        for path, skill in opened.items():
            self._open(path, skill, _RUNTIME_OF_TOOL.get(name, ""))
        self._unlock_skills_for(call)

    def _open(self, path: Path, skill: PromptSource, runtime: str) -> None:
        assert skill.file
        is_locked = path not in self._unlocked
        if not skill.file.for_model:
            # Codex lists skills by itself. Any other model reads this one only to work on it.
            if is_locked and runtime == "codex":
                raise ActionDenied(
                    f"Only the user can start the skill `{skill.name}`. {DO_WITHOUT}"
                )
            return
        if is_locked and skill.file.paths:
            raise ActionDenied(
                f"The skill `{skill.name}` is only for work on {', '.join(skill.file.paths)}. "
                "If the task is about such a file, open that first."
            )
        if reason := unenforceable_rule(skill, runtime):
            raise ActionDenied(f"{reason} {DO_WITHOUT}")
        self._for_run[path] = skill

    def _unlock_skills_for(self, call: CallFacts) -> None:
        waiting = {
            path: skill.file.paths
            for path, skill in self._watched.items()
            if skill.file and skill.file.for_model and skill.file.paths
            if path not in self._unlocked
        }
        if waiting:
            words = _WORD.findall(call.command)[:_MAX_WORDS]
            named = filter(os.path.lexists, locate_all(words, self._workspace))
            touched = [path for path in (*call.paths, *named) if path not in self._watched]
            for path, globs in waiting.items():
                if matches_any(touched, globs, self._folders):
                    self._unlocked.add(path)


def _reads(call: CallFacts, target: Path, skill: PromptSource) -> bool:
    """Whether a call shows the model a skill's file, which is at `target`."""
    if "read" in call.tools:
        return target in call.paths
    if SKILL_FILE not in call.command or not _PRINTS_FILE.search(call.command):
        return False
    # The command may change folder first, so the path cannot be resolved.
    names = "|".join(map(re.escape, {skill.path.parent.name, target.parent.name}))
    return bool(re.search(rf"(?<![\w-])({names})(?![\w.-])", call.command))
