"""Matching files against the `paths` of a rule in `.claude/rules`."""

import os
from pathlib import Path
from typing import Any

from soba.core.errors import ToolError
from soba.core.text import replace_surrogates
from soba.tools.search.globs import Globs

_MAX_PATTERNS = 50


class RulePaths:
    """The files for which a rule holds. `str()` gives its patterns."""

    def __init__(self, patterns: list[str], folder: Path) -> None:
        """The patterns start from `folder`, the one that has the `.claude`."""
        self._patterns = patterns
        self._prefix = os.path.join(folder, "")
        self._included = [Globs(p, folder, folder) for p in patterns if not p.startswith("!")]
        self._allowed = [Globs(p, folder, folder) for p in patterns if p.startswith("!")]

    @classmethod
    def parse(cls, value: object, folder: Path) -> "RulePaths | None":
        """Read the field `paths`. None is a rule for every file. Raises ToolError with a clause."""
        items: list[Any] = value if isinstance(value, list) else [value or ""]
        if not all(isinstance(item, str) for item in items):
            raise ToolError("its `paths` must be a list of patterns. Put each in quotes")
        patterns = [replace_surrogates(item.strip()) for item in items if item.strip()]
        if patterns in ([], ["**"], ["**/*"]):
            return None
        if len(patterns) > _MAX_PATTERNS:
            raise ToolError(f"its `paths` has over {_MAX_PATTERNS} patterns")
        try:
            return cls(patterns, folder)
        except ToolError:
            raise ToolError(
                "a pattern in its `paths` is too long, or has too many choices"
            ) from None

    def __str__(self) -> str:
        return ", ".join(self._patterns)

    def matches(self, path: str) -> bool:
        """Whether the rule holds for the file at an absolute path."""
        if not path.startswith(self._prefix):
            return False
        name = path.removeprefix(self._prefix)
        is_included = not self._included or any(globs.selects(name) for globs in self._included)
        return is_included and all(globs.selects(name) for globs in self._allowed)
