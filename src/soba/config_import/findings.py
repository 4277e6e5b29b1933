"""What the other agents' files hold, in Soba's terms, and what has no such form."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec import Struct

from soba.config.loader import Config

MAX_ENTRIES = 2000
"""The most entries that one list or object of a file may have."""
MAX_PROGRAMS = 200
"""The most hooks, and the most servers, that one file may have."""
MAX_RULE_LENGTH = 2000
MAX_WORKSPACE_BYTES = 128 << 10
_MAX_TOOL_DENIALS = 500

SERVERS, HOOKS = "mcpServers", "hooks"
ALLOWED, DENIED, PRIVATE = "allowSandboxedCommands", "denyCommands", "denyPaths"
INSTRUCTIONS, COMMANDS, SKILLS = "instructions", "commands", "skills"
RULES = (ALLOWED, DENIED, PRIVATE)
FILES = (INSTRUCTIONS, COMMANDS, SKILLS)


class Origin(Struct, frozen=True):
    """The file that something was found in."""

    path: Path
    folder: Path | None = None
    """The project folder that it is for: the workspace or one above. None means every folder."""
    is_repository: bool = False
    """Whether the file is the repository's, and so has none of the user's authority."""


class ImportItem(Struct, frozen=True):
    """One thing to copy."""

    target: str
    """A setting's dotted name, or one of `FILES`."""
    name: str
    """What identifies it within the target, from one version to the next."""
    value: Any
    origin: Origin
    cautions: tuple[str, ...] = ()
    only_keep: bool = False
    """Whether it must not be added now, although what an earlier import added may stay."""
    is_users_copy: bool = False
    """Whether it is the user's own server, to which `origin` only adds restrictions."""

    @property
    def is_restriction(self) -> bool:
        """Whether it forbids something."""
        if self.target == SERVERS:
            return not {"disabled", "includeTools", "excludeTools"}.isdisjoint(self.value or ())
        return self.target in (DENIED, PRIVATE, f"{HOOKS}.PreToolUse")


class Omission(Struct, frozen=True):
    """Something that was found and is not carried over."""

    origin: Origin
    what: str
    """Empty for the whole file."""
    reason: str
    is_restriction: bool = False
    """Whether Soba may allow more without it than the other agent does."""


class ToolDenial(Struct, frozen=True):
    """A rule that turns off an MCP server, or some of its tools."""

    origin: Origin
    rule: str
    pattern: str
    """`SERVER` or `SERVER__TOOL`, in which `*` stands for any text."""
    only_repository: bool = False
    """Whether it is about the repository's servers alone."""


class UncopiedCommandRule(Struct, frozen=True):
    """A rule that Soba cannot copy, and that takes some commands out of the allow rules."""

    origin: Origin
    rule: str
    start: str
    """The text with which each of those commands starts."""


@dataclass
class Findings:
    """All that has been found for one workspace."""

    config: Config
    items: list[ImportItem] = field(default_factory=list)
    omissions: list[Omission] = field(default_factory=list)
    tool_denials: list[ToolDenial] = field(default_factory=list)
    command_limits: list[UncopiedCommandRule] = field(default_factory=list)
    disabled_skills: set[str] = field(default_factory=set)
    """The names of the user's skills and commands that are turned off."""
    read: set[Path] = field(default_factory=set)
    """The files that have been found."""
    faults: set[tuple[Path, str]] = field(default_factory=set)
    """A file or folder, and the start of the targets for which its content is unknown."""

    def add(self, target: str, name: str, value: Any, origin: Origin, *cautions: str) -> None:
        """Record something to copy. Empty cautions are dropped."""
        self.items.append(ImportItem(target, name, value, origin, tuple(filter(None, cautions))))

    def deny_tools(self, denial: ToolDenial) -> None:
        """Record a rule about MCP servers, unless it is garbled or there are too many."""
        if not denial.pattern.isprintable():
            reason = "It has a character that cannot be shown."
            self.omit(denial.origin, denial.rule or denial.pattern, reason, restriction=True)
        elif len(self.tool_denials) < _MAX_TOOL_DENIALS:
            self.tool_denials.append(denial)
        else:
            reason = f"There are over {_MAX_TOOL_DENIALS} rules about MCP servers, the limit."
            self.omit(denial.origin, denial.rule or denial.pattern, reason, restriction=True)

    def omit(self, origin: Origin, what: str, reason: str, *, restriction: bool = False) -> None:
        """Record something that is not carried over."""
        self.omissions.append(Omission(origin, what, reason, restriction))

    def fail(self, origin: Origin, what: str, reason: str, target: str = "") -> None:
        """Record that a file, or its part for `target`, is unreadable.

        What an earlier import took from there stays, as nothing says that it is gone.
        """
        self.faults.add((origin.path, target))
        self.omit(origin, what, reason, restriction=target not in (SERVERS, ALLOWED, *FILES))

    def table(self, origin: Origin, what: str, value: Any, target: str = "") -> dict[str, Any]:
        """Return `value` without comments if it is an object. Anything else is reported."""
        if not self._is_usable(origin, what, value, dict, target):
            return {}
        return {
            key: inner
            for key, inner in value.items()
            if not (key.startswith(("_", "//", "$")) and isinstance(inner, str))
        }

    def array(self, origin: Origin, what: str, value: Any, target: str = "") -> list[Any]:
        """Return `value` if it is a list. Anything else counts as empty, and is reported."""
        return value if self._is_usable(origin, what, value, list, target) else []

    def _is_usable(self, origin: Origin, what: str, value: Any, kind: type, target: str) -> bool:
        if value is None:
            return False
        limit = MAX_PROGRAMS if target.startswith((SERVERS, HOOKS)) else MAX_ENTRIES
        if not isinstance(value, kind):
            expected = "an object" if kind is dict else "a list"
            self.fail(origin, what, f"It must be {expected}.", target)
        elif isinstance(value, list | dict) and len(value) > limit:
            self.fail(origin, what, f"It has over {limit:,} entries, the limit.", target)
        else:
            return True
        return False
