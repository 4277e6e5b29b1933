"""Parsing the patterns of `denyPaths`: those of .gitignore, plus `~/` and absolute paths."""

import re
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from soba.core.errors import ConfigError

MAX_PATTERNS = 500
_MAX_LENGTH = 1024
_TOKEN = re.compile(r"\\.|\[[!^]?+\]?+[^]]*\]|.")
_SYSTEM_FOLDERS = (
    *("bin", "dev", "etc", "home", "lib", "lib64", "proc", "run", "sbin", "sys", "tmp", "usr"),
    *("var", "Users"),
)
_MISTAKES = (
    (r"[\0-\x1f]", "has a control character. Give each pattern as an item of the list"),
    (r"^!?\s|(?<!\\)\s$", "starts or ends with a space"),
    (r"^#", r"would be a comment in .gitignore. For a name that starts with #, write \#"),
    (r"^!?~[^/]", r"starts with ~. For your home folder write ~/, and for a name write \~"),
    (r"^!?\$[{A-Z]", "starts with a variable, which is not expanded. Write the path, or ~/"),
    (r"(?<!\\)\{.*,.*\}", "has braces, which are not expanded. Write one pattern for each choice"),
    (r"(?<!\\)(\\\\)*\\([\w./]|$)", "has a backslash that escapes nothing. Put / between folders"),
    (r"(^!?|/)\.\.(/|$)", "has `..` in it. For a path outside the workspace, start with / or ~/"),
    (r"\[:\w+:\]", "has a named character class. Write a range, such as [0-9]"),
)


class PathPattern(Struct, frozen=True, kw_only=True):
    """One parsed pattern."""

    start: Literal["project", "home", "project or root"]
    """The folder that `parts` start from. A leading slash has both of its usual meanings."""
    parts: tuple[str, ...]
    """For each name in a path, a glob in fnmatch's syntax, or `**` for any number of folders."""
    is_exception: bool
    """Whether it starts with `!`."""
    only_folders: bool


def validate_patterns(texts: Iterable[str], place: str) -> None:
    """Raise a ConfigError that starts with `place`, unless `texts` are a valid `denyPaths`."""
    for index, text in enumerate(texts):
        if index == MAX_PATTERNS:
            raise ConfigError(f"{place}: `denyPaths` has over {MAX_PATTERNS} patterns.")
        try:
            parse_pattern(text)
        except ValueError as error:
            shown = text[:80] if text.isprintable() else ascii(text[:80])
            raise ConfigError(f"{place}: `denyPaths[{index}]`, `{shown}`, {error}.") from None


def parse_pattern(text: str) -> PathPattern:
    """Parse a pattern. Raises ValueError with the rest of a sentence that starts with it."""
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"is over {_MAX_LENGTH} characters long")
    for mistake, explanation in _MISTAKES:
        if re.search(mistake, text):
            raise ValueError(explanation)
    body, is_exception = text.removeprefix("!"), text.startswith("!")
    in_home = body == "~" or body.startswith("~/")
    names = [name for name in body.split("/")[1 if in_home else 0 :] if name not in ("", ".")]
    named = [name for name in names if name.strip("*")]
    if not names or not (named or is_exception):
        raise ValueError("names no file, or every file")
    if body.startswith("/") and named == names[:1] and names[0] in _SYSTEM_FOLDERS:
        raise ValueError(f"is a system folder. For the one in the workspace, write .{body}")

    parts = ["**" if re.fullmatch(r"\*\*+", name) else _to_fnmatch(name) for name in names]
    if "/" not in body.rstrip("/") and not in_home:
        parts.insert(0, "**")
    if parts[-1] == "**":
        parts.append("*")
    return PathPattern(
        start="home" if in_home else "project or root" if body.startswith("/") else "project",
        parts=tuple(parts),
        is_exception=is_exception,
        only_folders=body.endswith("/"),
    )


def _to_fnmatch(name: str) -> str:
    glob = ""
    for token in _TOKEN.findall(name):
        if token == "[":
            raise ValueError(r"has a [ with no ]. For the character itself, write \[")
        if token.startswith("\\"):
            token = f"[{token[-1]}]" if token[-1] in "*?[" else token[-1]
        glob += re.sub(r"^\[\^", "[!", token)
    return glob
