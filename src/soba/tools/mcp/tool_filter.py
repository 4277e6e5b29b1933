"""Applying an entry's `includeTools` and `excludeTools` to a server's tools."""

from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase

from soba.config.mcp_settings import McpServerSettings
from soba.config.setting_names import did_you_mean


class ToolFilter:
    """Decides which of one server's tools are offered.

    A tool is given as its spellings: the server's name for it, and its `mcp__` name. Where a
    pattern is doubtful, the tool is withheld: only an exclusion ignores case and `(arguments)`.
    """

    def __init__(self, entry: McpServerSettings) -> None:
        self._included, self._excluded = entry.include_tools, entry.exclude_tools

    def allows(self, spellings: Collection[str]) -> bool:
        """Whether the tool with these names is offered."""
        if any(_excludes(pattern, spellings) for pattern in self._excluded):
            return False
        return self._included is None or any(_matches(one, spellings) for one in self._included)

    def warnings(self, spellings: Collection[str]) -> Iterator[str]:
        """Warn of each name that none of the server's tools has, as it may be misspelt."""
        lists = (
            ("includeTools", self._included, _matches),
            ("excludeTools", self._excluded, _excludes),
        )
        for key, patterns, matches in lists:
            for pattern in patterns or ():
                if "*" not in pattern and not matches(pattern, spellings):
                    hint = did_you_mean(pattern, spellings)
                    yield f"It has no tool `{pattern}`, which `{key}` names.{hint}"


def _matches(pattern: str, names: Collection[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def _excludes(pattern: str, names: Collection[str]) -> bool:
    lowered = [name.lower() for name in names]
    forms = pattern.lower(), pattern.lower().partition("(")[0].strip()
    return any(_matches(form, lowered) for form in forms)
