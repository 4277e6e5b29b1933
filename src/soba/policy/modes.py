"""What each permission mode allows. No other package interprets a mode's name."""

from msgspec import Struct

from soba.config.settings import Mode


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


# From the strictest to the most permissive.
LEVELS: dict[Mode, PermissionLevel] = {
    "read-only": PermissionLevel(can_write=False, claude_code_name="plan"),
    "ask": PermissionLevel(asks_first=True, claude_code_name="default"),
    "auto": PermissionLevel(claude_code_name="acceptEdits"),
    "full": PermissionLevel(restricted=False, claude_code_name="bypassPermissions"),
}


def stricter(first: Mode, second: Mode) -> Mode:
    """Whichever of two modes allows less."""
    return min(first, second, key=list(LEVELS).index)


def mode_for_grant(owners_mode: Mode, *, can_write: bool) -> Mode:
    """The mode of an app's run: never more than the owner's own, and never unsandboxed."""
    return stricter(owners_mode, "auto" if can_write else "read-only")
