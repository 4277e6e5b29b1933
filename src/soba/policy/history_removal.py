"""Recognising the commands that delete or move a git folder, which no snapshot holds."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import pairwise, takewhile
from pathlib import Path

from soba.policy.shell_parser import Words

_REMOVERS = ("rm", "mv", "shred", "unlink", "trash")
_FILTER = re.compile(r"-i?(name|path|regex|wholename)|-empty")


def removes_history(words: Words, folder: Path, unknown: Sequence[str] = ()) -> bool:
    """`unknown` is how the line spells the words whose value is not known, such as globs."""
    if words[:1] == ("find",):
        return _find_removes(words, folder)
    if not words or words[0] not in _REMOVERS:
        return False
    operands = [word for word in words[1:] if word and not word.startswith("-")]
    if any(map(_in_git, [*operands, *(unknown if None in words else ())])):
        return True
    # A folder that is moved takes its history along.
    return words[0] != "mv" and any(_holds_git(word, folder) for word in operands)


def _find_removes(words: Words, folder: Path) -> bool:
    if not {"-delete", *_REMOVERS}.intersection(words):
        return False
    known = [word for word in words[1:] if word]
    starts = list(takewhile(lambda word: not word.startswith("-"), known)) or ["."]
    filters = [value for option, value in pairwise([*known, ""]) if _FILTER.fullmatch(option)]
    if not filters:
        return any(_in_git(start) or _holds_git(start, folder) for start in starts)
    if all(value.endswith(".lock") for value in filters):
        return False
    spared = {"-o", "-not", "!"}.intersection(words)  # the usual reason for naming .git
    return any(map(_in_git, starts if spared else starts + filters))


def _in_git(path: str) -> bool:
    """Removing a stale lock is routine. A glob matches a leading dot only by spelling it."""
    names = re.split(r"[/{},]", re.sub(r"""["'\\]""", "", path).lower())
    named = any(name.startswith(".") and fnmatchcase(".git", name) for name in names)
    return named and not names[-1].endswith(".lock")


def _holds_git(path: str, folder: Path) -> bool:
    """Outside the workspace are only the command's own scratch clones, or what it cannot write."""
    target = Path(os.path.normpath(folder / path))
    if folder.is_relative_to(target):
        target = folder
    return target.is_relative_to(folder) and os.path.isdir(target / ".git")
