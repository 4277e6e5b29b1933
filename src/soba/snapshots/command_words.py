"""Whether a command names a file, which is evidence that it was the one to change the file."""

import re
from collections import Counter
from collections.abc import Callable
from fnmatch import translate

_SEPARATORS = re.compile(r"""[\s;&|<>()'"`=,{}]+""")
_MAX_PATTERNS = 100


def names_path(command: str) -> Callable[[str], bool]:
    """Return a test of whether a word of the command ends in a path's name, or in a folder's."""
    names = {word.rstrip("/").rpartition("/")[2] for word in _SEPARATORS.split(command)}
    patterns = sorted(name for name in names if "*" in name and name.strip("*"))[:_MAX_PATTERNS]
    pattern = re.compile("|".join(map(translate, patterns))) if patterns else None

    def is_named(path: str) -> bool:
        return any(part in names or (pattern and pattern.match(part)) for part in path.split("/"))

    return is_named


def may_write_file(command: str) -> Callable[[str], bool]:
    """Return a test of whether the command names a file itself, and not just to print it."""
    from soba.policy.check_commands import only_looks
    from soba.policy.shell_structure import simple_commands

    words = Counter(_SEPARATORS.split(command))
    for simple in simple_commands(command):
        if only_looks(simple.words) and simple.words[0] != "tee":
            words -= Counter(_SEPARATORS.split(" ".join(filter(None, simple.words))))
    is_named = names_path(" ".join(words))
    return lambda path: is_named(path.rpartition("/")[2])
