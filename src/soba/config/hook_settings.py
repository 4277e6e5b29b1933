"""The setting `hooks`, which has Claude Code's format."""

from typing import Annotated, Literal

from msgspec import Meta

from soba.config.setting_types import Command, SettingsSection


class HookCommand(SettingsSection, frozen=True, kw_only=True, omit_defaults=True):
    """A shell command that runs at an event."""

    type: Literal["command"] = "command"
    command: Command
    timeout: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    """Seconds."""
    sandbox: bool = False
    """Whether it runs in the sandbox and may only deny or ask, as one from a repository must."""


class HookGroup(SettingsSection, frozen=True, kw_only=True, omit_defaults=True):
    """The hooks that run when `matcher` fits an event."""

    matcher: str = ""
    hooks: tuple[HookCommand, ...]


class HookSettings(SettingsSection, frozen=True, rename="pascal"):
    """The hooks of each event."""

    session_start: tuple[HookGroup, ...] = ()
    user_prompt_submit: tuple[HookGroup, ...] = ()
    pre_tool_use: tuple[HookGroup, ...] = ()
    post_tool_use: tuple[HookGroup, ...] = ()
    stop: tuple[HookGroup, ...] = ()
    pre_compact: tuple[HookGroup, ...] = ()
    notification: tuple[HookGroup, ...] = ()
    session_end: tuple[HookGroup, ...] = ()
