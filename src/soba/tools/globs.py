"""The `glob` of a search, in the forms that models write it."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from soba.core.errors import ToolError

_MOST_GLOBS = 100
_TOO_MANY = f"`glob` has over {_MOST_GLOBS} alternatives. Use fewer."


def alternatives(text: str, root: Path) -> list[str]:
    """Globs with no braces. One that excludes starts with `!`, and one from the top with `/`."""
    found = []
    for whole in _expand_braces(text.removeprefix("./")):
        # A comma parts two globs, unless it is in a file's name.
        for glob in dict.fromkeys([whole, *filter(None, map(str.strip, whole.split(",")))]):
            bare = re.sub(rf"^({re.escape(str(root))}|\.)/", "/", glob.removeprefix("!"))
            excludes = "!" in (whole[:1], glob[:1])
            found += ["!" * excludes + bare.replace("[^", "[!")] * bool(bare)
    if len(found) > _MOST_GLOBS:
        raise ToolError(_TOO_MANY)
    return found


def select(globs: Sequence[str], *spellings: str) -> bool:
    """Whether the file that has these paths is wanted."""
    hits = [g for g in globs if any(_matches(g.removeprefix("!"), path) for path in spellings)]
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
        if len(finished) > _MOST_GLOBS:
            raise ToolError(_TOO_MANY)
    return finished


def _matches(glob: str, path: str) -> bool:
    """A glob with no slash is for the file's name, and one that ends in a slash for a folder."""
    if "/" not in glob:
        return fnmatchcase(path.rpartition("/")[2], glob)
    whole = (glob + "**" * glob.endswith("/")).removeprefix("/")
    return _matches_parts(whole.split("/"), path.split("/"))


def _matches_parts(globs: Sequence[str], names: Sequence[str]) -> bool:
    reached = {0}  # how many of the names the globs so far can stand for
    for glob in globs:
        if glob == "**":
            reached = set(range(min(reached, default=len(names) + 1), len(names) + 1))
        else:
            reached = {n + 1 for n in reached if n < len(names) and fnmatchcase(names[n], glob)}
    return len(names) in reached
