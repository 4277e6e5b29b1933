"""What each permission mode allows. No other package interprets a mode's name."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from soba.config.settings import Mode

ReadOnlyPurpose = Literal["plan", "review", "explore"]
"""Work that is read-only whatever the mode. `explore` is that of a read-only sub-agent."""


class PermissionLevel(Struct, frozen=True, kw_only=True):
    """The properties of one permission mode."""

    can_write: bool = True
    """Tools may change things. Without it, those that only do so are not offered."""
    asks_first: bool = False
    """Every edit, command and MCP tool that may change things needs approval."""
    restricted: bool = True
    """Commands run in the sandbox, and the file tools reach no further than they do."""
    claude_code_name: str
    """The nearest of Claude Code's modes, which is what hooks are told."""
    cause: str = ""
    """Why nothing may be changed, as a sentence for the model, if the user's mode is not why."""

    def explain(self, denial: str) -> str:
        """Add the cause, if there is one, to the reason for denying a change."""
        return f"{denial} {self.cause}" if self.cause else denial


# From the strictest to the most permissive.
LEVELS: dict[Mode, PermissionLevel] = {
    "read-only": PermissionLevel(can_write=False, claude_code_name="plan"),
    "ask": PermissionLevel(asks_first=True, claude_code_name="default"),
    "auto": PermissionLevel(claude_code_name="acceptEdits"),
    "full": PermissionLevel(restricted=False, claude_code_name="bypassPermissions"),
}

_CAUSES: dict[ReadOnlyPurpose, str] = {
    "plan": "You are planning, which is read-only: put this in your plan.",
    "review": "You are reviewing, which is read-only: only report what you find.",
    "explore": "You are a read-only sub-agent: only report what you find.",
}


def level_for(mode: Mode, purpose: ReadOnlyPurpose | None) -> PermissionLevel:
    """The level of `mode`. With a `purpose` it is read-only, and still asks where `mode` does."""
    if not purpose:
        return LEVELS[mode]
    return replace(LEVELS["read-only"], asks_first=LEVELS[mode].asks_first, cause=_CAUSES[purpose])


def stricter(first: Mode, second: Mode) -> Mode:
    """Whichever of two modes allows less."""
    return min(first, second, key=list(LEVELS).index)


def mode_for_grant(owners_mode: Mode, *, can_write: bool) -> Mode:
    """The mode of an app's run: never more than the owner's own, and never unsandboxed."""
    return stricter(owners_mode, "auto" if can_write else "read-only")
