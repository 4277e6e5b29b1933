"""Parsing and matching the search tool's `glob` argument, in the forms that models write it."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from soba.core.errors import ToolError

_MAX_GLOBS = 100
_TOO_MANY = f"`glob` has over {_MAX_GLOBS} alternatives. Use fewer."


def parse(text: str, root: Path) -> list[str]:
    """Expand braces and commas into a list of simple globs.

    One that excludes starts with `!`, and one that is anchored at the top starts with `/`.
    """
    found = []
    for whole in _expand_braces(text.removeprefix("./")):
        # A comma separates two globs, unless it is in a file's name.
        for glob in dict.fromkeys([whole, *filter(None, map(str.strip, whole.split(",")))]):
            bare = re.sub(rf"^({re.escape(str(root))}|\.)/", "/", glob.removeprefix("!"))
            excludes = "!" in (whole[:1], glob[:1])
            if bare := bare.replace("[^", "[!"):
                found.append(f"!{bare}" if excludes else bare)
    if len(found) > _MAX_GLOBS:
        raise ToolError(_TOO_MANY)
    return found


def is_selected(globs: Sequence[str], *paths: str) -> bool:
    """Whether the globs include a file and do not exclude it, by any of its equivalent `paths`."""
    hits = [g for g in globs if any(_matches(g.removeprefix("!"), path) for path in paths)]
    only_excludes = all(glob.startswith("!") for glob in globs)
    return (only_excludes or bool(hits)) and not any(glob.startswith("!") for glob in hits)


def _expand_braces(glob: str) -> list[str]:
    finished, waiting = [], [glob]
    while waiting:
        glob = waiting.pop()
        if braces := re.search(r"\{([^{}]*)\}", glob):
            before, after = glob[: braces.start()], glob[braces.end() :]
            waiting += [before + choice + after for choice in braces[1].split(",")]
        else:
            finished.append(glob)
        if len(finished) > _MAX_GLOBS:
            raise ToolError(_TOO_MANY)
    return finished


def _matches(glob: str, path: str) -> bool:
    """Match one glob. With no slash it applies to the name, and with a final slash to a folder."""
    if "/" not in glob:
        return fnmatchcase(path.rpartition("/")[2], glob)
    whole = (f"{glob}**" if glob.endswith("/") else glob).removeprefix("/")
    return _matches_parts(whole.split("/"), path.split("/"))


def _matches_parts(globs: Sequence[str], names: Sequence[str]) -> bool:
    reached = {0}  # how many of the names the globs so far can stand for
    for glob in globs:
        if glob == "**":
            reached = set(range(min(reached, default=len(names) + 1), len(names) + 1))
        else:
            reached = {n + 1 for n in reached if n < len(names) and fnmatchcase(names[n], glob)}
    return len(names) in reached
