"""Telling a file's new errors from those that it had before a change."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from difflib import SequenceMatcher

from msgspec import Struct

from soba.tools.diagnostics.change import Problem

_MAX_DIFFED_LINES = 1500
"""A longer run of changed lines counts as one hunk, since a diff can take quadratic time."""


class CheckedText(Struct, frozen=True):
    """One version of a file, and the errors in it."""

    text: str
    problems: Sequence[Problem]


class _Located(Struct, frozen=True):
    """An error, with its place in terms that both versions of the file share."""

    problem: Problem
    source: str
    """Its line, without indentation."""
    place: int
    """For an unchanged line, its index in the new version. For a changed one, a hunk's id, < 0."""

    @property
    def kind(self) -> tuple[str, str]:
        """What the error is, apart from any line numbers in its message."""
        return self.problem.code, re.sub(r"(?i)(\blines? |\w:)\d+", r"\1", self.problem.message)


def split_lines(text: str) -> list[str]:
    """Split text into lines as the Language Server Protocol does."""
    return re.split(r"\r\n|\r|\n", text)


def new_problems(before: CheckedText, after: CheckedText) -> list[Problem]:
    """Return the errors in `after` that are not in `before`. Each old one accounts for one."""
    if not (before.problems and after.problems):
        return list(after.problems)
    old_lines, new_lines = split_lines(before.text), split_lines(after.text)
    old_places, new_places = _places(old_lines, new_lines)
    old = _locate(before.problems, old_lines, old_places)
    new = _locate(after.problems, new_lines, new_places)
    # From the surest match to the loosest, so that of two like errors the added one is left.
    keys: list[Callable[[_Located], Hashable]] = [
        lambda one: (one.kind, one.place, one.source, one.problem.column),
        lambda one: (one.kind, one.place, one.source),
        lambda one: (one.kind, one.source),  # its line was moved
        lambda one: (one.kind, one.place),  # its line was edited
        # It is worded differently, as after a type that it names was renamed.
        lambda one: (one.problem.code or one.kind, one.place, one.source, one.problem.column),
    ]
    for key in keys:
        old, new = _drop_pairs(old, new, key)
    # An error that is reported once for a file, as at a name's first use, can move between lines.
    # Only one that left one hunk and appears in another was fixed and made again.
    in_hunks = [one for one in old if one.place < 0]
    _, new = _drop_pairs([one for one in old if one.place >= 0], new, lambda one: one.kind)
    _, unchanged = _drop_pairs(in_hunks, [one for one in new if one.place >= 0], lambda o: o.kind)
    return sorted(one.problem for one in (*unchanged, *(one for one in new if one.place < 0)))


def _drop_pairs(
    old: list[_Located], new: list[_Located], key: Callable[[_Located], Hashable]
) -> tuple[list[_Located], list[_Located]]:
    """Pair old and new errors that have the same key, and return those left of each."""
    waiting = defaultdict(list)
    for one in old:
        waiting[key(one)].append(one)
    unpaired = []
    for one in new:
        if partners := waiting.get(key(one)):
            partners.pop()
        else:
            unpaired.append(one)
    return [one for partners in waiting.values() for one in partners], unpaired


def _locate(problems: Sequence[Problem], lines: list[str], places: list[int]) -> list[_Located]:
    indexes = (min(problem.line, len(lines)) - 1 for problem in problems)
    return [
        _Located(problem, lines[index].strip(), places[index])
        for problem, index in zip(problems, indexes, strict=True)
    ]


def _places(old: list[str], new: list[str]) -> tuple[list[int], list[int]]:
    """The `_Located.place` of each line of the two versions."""
    head, tail, shorter = 0, 0, min(len(old), len(new))
    while head < shorter and old[head] == new[head]:
        head += 1
    while tail < shorter - head and old[-1 - tail] == new[-1 - tail]:
        tail += 1
    old_middle, new_middle = old[head : len(old) - tail], new[head : len(new) - tail]
    blocks: Sequence[tuple[str, int, int, int, int]]
    if max(len(old_middle), len(new_middle)) > _MAX_DIFFED_LINES:
        blocks = [("replace", 0, len(old_middle), 0, len(new_middle))]
    else:
        blocks = SequenceMatcher(None, old_middle, new_middle).get_opcodes()
    old_places, new_places = list(range(head)), list(range(head))
    for hunk, (tag, old_start, old_end, new_start, new_end) in enumerate(blocks, 1):
        kept = range(head + new_start, head + new_end)
        old_places += kept if tag == "equal" else [-hunk] * (old_end - old_start)
        new_places += kept if tag == "equal" else [-hunk] * len(kept)
    ending = range(len(new) - tail, len(new))
    return [*old_places, *ending], [*new_places, *ending]
