"""The text files of a user's or a project's set-up that are in force in a session."""

from typing import Literal

from msgspec import Struct


class SetupFile(Struct, frozen=True):
    """One instruction file, skill, command or sub-agent that Soba has found."""

    kind: Literal["instructions", "skill", "command", "agent"]
    path: str
    """As the user is shown it."""
    size: int
    """The file's bytes."""
    note: str = ""
    """How it falls short of being in force in full, such as "cut to 4,096 bytes", if it does."""
    is_loaded: bool = True
    """False if it was left out, or `is_waiting`. `note` says why."""
    is_waiting: bool = False
    """Whether it loads once a tool touches a file that it is for."""
