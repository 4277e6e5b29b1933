"""What a session's system prompt is rendered from, in the form that the session log stores."""

from msgspec import Struct

from soba.config.settings import Mode


class Situation(Struct, frozen=True, kw_only=True):
    """The facts about a model's surroundings that can change during a session."""

    mode: Mode
    date: str
    sandboxed: bool | None = None
    """Whether a sandbox works on this machine, or None if that has not mattered yet."""
    has_proxy: bool = False
    """Whether that sandbox can give commands Soba's proxy, as far as is known."""
    timeouts: tuple[float, float] = (0, 0)
    """The default and the longest time for a command, in seconds."""
    head: str = ""
    """A description of what git has checked out."""
    added: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()
    """The model's tools that have the name of a built-in file or shell tool, and `ask_user`."""
    replaced: tuple[str, ...] = ()
    """Those of `tools` that are the app's own, to which the mode does not apply."""


class Excerpt(Struct, frozen=True):
    """The first entries of a list, each quoted for the prompt."""

    entries: tuple[str, ...]
    total: int | None
    """The length of the whole list, or None if it was too long to count."""


class WorkspaceOverview(Struct, frozen=True, kw_only=True):
    """A workspace as it was when the session began. None is unknown."""

    files: Excerpt | None = None
    in_repository: bool = False
    changes: Excerpt | None = None
    unborn: bool = False
    """Whether the branch has no commits."""


class PromptState(Struct, frozen=True, kw_only=True):
    """Everything that decides the text of a system prompt."""

    workspace: str
    """The workspace's path, or "" for a run that has no access to it."""
    confined: bool
    window: int
    situation: Situation
    overview: WorkspaceOverview
    sections: dict[str, str]
    """The rendered skills, MCP servers' descriptions and instructions, by a fixed name."""
    system: str | None = None
    """What the app has put in place of the coding prompt."""
