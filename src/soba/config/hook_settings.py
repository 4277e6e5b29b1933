"""The setting `hooks`, which has Claude Code's format."""

from typing import Annotated

from msgspec import Meta, field

from soba.config.setting_types import Command, SettingsSection


class HookCommand(SettingsSection, frozen=True, kw_only=True, omit_defaults=True):
    """A shell command that runs at an event.

    Claude Code's other types of hook load too, and a session warns that it does not run them.
    """

    type: str = "command"
    command: Command = ""
    args: tuple[str, ...] | None = None
    """With these, `command` is a program, and no shell is involved."""
    shell: str | None = None
    condition: str = field(default="", name="if")
    """A rule such as `Bash(git *)`, which a tool call must also fit."""
    in_background: bool = field(default=False, name="async")
    """Whether the run continues without waiting, so that the hook can block nothing."""
    status_message: str = ""
    """Accepted because Claude Code uses it, and not shown."""
    timeout: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    """Seconds."""
    sandbox: bool = False
    """Whether it runs in the sandbox and may only deny or ask, as one from a repository must."""

    @property
    def problem(self) -> str:
        """Why Soba cannot run this hook, or an empty string if it can."""
        if self.type.strip().lower() != "command":
            return f"its type is `{self.type}`, and Soba runs only the type `command`"
        if not self.command:
            return "it has no `command`"
        if self.shell not in (None, "bash"):
            return f"its shell is `{self.shell}`, and Soba has only `bash`"
        return ""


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
