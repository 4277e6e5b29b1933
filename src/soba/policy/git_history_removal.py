"""Recognising the commands that delete or move a git folder, which no snapshot holds."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import pairwise, takewhile
from pathlib import Path

from soba.policy.shell_parser import Words

_REMOVAL_PROGRAMS = ("rm", "mv", "shred", "unlink", "trash")
_FIND_FILTER = re.compile(r"-i?(name|path|regex|wholename)|-empty")


def removes_history(words: Words, folder: Path, unknown: Sequence[str] = ()) -> bool:
    """Whether a command, run in `folder`, may delete or move `.git` or something inside it.

    `unknown` is the source text of the words whose value is not known, such as globs.
    """
    if words[:1] == ("find",):
        return _find_removes(words, folder)
    if not words or words[0] not in _REMOVAL_PROGRAMS:
        return False
    operands = [word for word in words[1:] if word and not word.startswith("-")]
    if any(map(_is_git_path, [*operands, *(unknown if None in words else ())])):
        return True
    # A folder that is moved takes its history along.
    return words[0] != "mv" and any(_contains_repository(word, folder) for word in operands)


def _find_removes(words: Words, folder: Path) -> bool:
    if not {"-delete", *_REMOVAL_PROGRAMS}.intersection(words):
        return False
    known = [word for word in words[1:] if word]
    starts = list(takewhile(lambda word: not word.startswith("-"), known)) or ["."]
    filters = [value for option, value in pairwise([*known, ""]) if _FIND_FILTER.fullmatch(option)]
    if not filters:
        return any(_is_git_path(start) or _contains_repository(start, folder) for start in starts)
    if all(value.endswith(".lock") for value in filters):
        return False
    excludes = {"-o", "-not", "!"}.intersection(words)  # .git is usually named to skip it
    return any(map(_is_git_path, starts if excludes else starts + filters))


def _is_git_path(path: str) -> bool:
    """Whether a path or glob may refer to `.git` or something inside it.

    Lock files do not count, as removing a stale one is routine. A glob matches a leading dot only
    if it spells the dot out.
    """
    names = re.split(r"[/{},]", re.sub(r"""["'\\]""", "", path).lower())
    named = any(name.startswith(".") and fnmatchcase(".git", name) for name in names)
    return named and not names[-1].endswith(".lock")


def _contains_repository(path: str, folder: Path) -> bool:
    """Whether deleting `path` would delete a repository in the workspace `folder`.

    Repositories outside it do not count: they are the command's scratch clones, or not writable.
    """
    target = Path(os.path.normpath(folder / path))
    if folder.is_relative_to(target):
        target = folder
    return target.is_relative_to(folder) and os.path.isdir(target / ".git")
