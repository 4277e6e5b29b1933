"""The policy as it applies to one session: its mode, its rules and its workspace."""

import asyncio
from pathlib import Path

from msgspec.structs import replace

from soba.config.home import HomePaths, find_home
from soba.config.host_entries import Destination
from soba.config.settings import Mode, Settings
from soba.core.actions import (
    Action,
    FileEditAction,
    JobInputAction,
    McpCallAction,
    NetworkAction,
    OutsideReadAction,
    ShellCommandAction,
)
from soba.core.approvals import Decision
from soba.core.errors import ConfigError, StorageError, ToolRefused
from soba.core.events import Emit, Notice
from soba.policy.command_rules import CommandRules, program_names
from soba.policy.decide import READ_ONLY_FILES, decide
from soba.policy.hosts import AllowedHosts, closed_network_reason
from soba.policy.modes import LEVELS, PermissionLevel, ReadOnlyPurpose, level_for
from soba.policy.read_only_commands import is_read_only
from soba.policy.tool_paths import ToolPathResolver
from soba.policy.untrusted_path import UntrustedPathPrograms
from soba.policy.verdicts import Allow, Ask, CommandApprovalScope, Verdict
from soba.sandbox.command_view import CommandView
from soba.sandbox.workspace import Workspace

_EXPOSES_PRIVATE = "(With no sandbox it can read and change the private files in your denyPaths.)"


class Permissions:
    """What a session's tools may do. `mode` and `planning` can change even during a run."""

    def __init__(
        self,
        workspace: Workspace,
        settings: Settings,
        *,
        has_shell: bool = False,
        home: HomePaths | None = None,
    ) -> None:
        """`has_shell` says that the session's `bash` is Soba's own. Answers are saved in `home`.

        Raises ConfigError for a command rule that cannot be parsed, or a bad SOBA_SANDBOX.
        """
        self.workspace = workspace
        self.mode = settings.permissions
        """The mode that the user chose. It alone decides the tool list and the system prompt."""
        self.planning = self.reviewing = False
        self.hosts = AllowedHosts(settings.network.allow)
        self.command_view = CommandView(workspace)
        self.tool_paths = ToolPathResolver(workspace, self.command_view if has_shell else None)
        self._has_shell = has_shell
        self._home = home
        self._rules = CommandRules(settings, workspace.root, sandbox_only=workspace.confined)
        self._path_programs = UntrustedPathPrograms(workspace)

    def folders_changed(self) -> None:
        """Take account of a folder that has been added to the workspace."""
        view = self.command_view if self._has_shell else None
        self.tool_paths = ToolPathResolver(self.workspace, view)

    @property
    def read_only_for(self) -> ReadOnlyPurpose | None:
        """Why nothing may be changed whatever the mode, if that is so."""
        if self.reviewing:
            return "review"
        return "plan" if self.planning else None

    @property
    def effective_mode(self) -> Mode:
        """The mode that is in force."""
        return "read-only" if self.read_only_for else self.mode

    @property
    def level(self) -> PermissionLevel:
        """What is allowed right now."""
        return level_for(self.mode, self.read_only_for)

    @property
    def chosen_level(self) -> PermissionLevel:
        """What the user's mode allows. Use it for what a model is offered, and never to allow."""
        return LEVELS[self.mode]

    @property
    def network_is_closed(self) -> bool:
        """Whether no entry holds and no port is published: in read-only mode, or for a hub."""
        return bool(closed_network_reason(self.level, confined=self.workspace.confined))

    def open_local_ports(self) -> frozenset[int]:
        """The ports of the machine's localhost that sandboxed commands may reach right now."""
        return frozenset() if self.network_is_closed else self.hosts.local_ports()

    def decide(self, action: Action, mode: Mode | None = None) -> Verdict:
        """The policy's verdict on `action`, given the mode and the programs on PATH right now.

        `mode` stands in for the session's, to which it must be equal in being restricted or not.
        """
        if isinstance(action, ShellCommandAction) and action.escalation and self.level.restricted:
            untrusted = self._path_programs.among(program_names(action.command))
            action = replace(action, untrusted_programs=tuple(untrusted))
        if isinstance(action, JobInputAction) and not action.sandboxed and self.level.restricted:
            untrusted = self._path_programs.among(program_names(action.text))
            action = replace(action, untrusted_programs=tuple(untrusted))
        if self.workspace.private_files and isinstance(action, ShellCommandAction):
            exposed = action.no_sandbox_reason and f"{action.no_sandbox_reason} {_EXPOSES_PRIVATE}"
            action = replace(action, no_sandbox_reason=exposed)
        if isinstance(action, OutsideReadAction) and not self._has_shell:
            action = replace(action, has_shell=False)
        if isinstance(action, NetworkAction):
            action = replace(
                action, listed=self.hosts.covers(Destination(action.host, action.port))
            )
        return decide(action, mode or self.mode, self._rules, self.read_only_for)

    def flag_that_allows(self, action: Action) -> str:
        """The flag for the strictest mode in which `action` needs no approval, or ""."""
        modes = list(LEVELS)
        for mode in modes[modes.index(self.mode) + 1 :]:
            if isinstance(self.decide(action, mode), Allow):
                return f"--permissions {mode}"
        return ""

    async def record_approval(self, approved: Ask, decision: Decision, emit: Emit) -> None:
        """Apply what an allowing `decision` from `Approvals.ask` means for later actions."""
        if isinstance(approved.scope, CommandApprovalScope) and approved.scope.untrusted_programs:
            # The request showed these changes to programs on PATH, so stop warning of them.
            self._path_programs.accept()
        if decision.prefix:
            prefix = approved.request.prefix
            self._rules.allow_in_sandbox(prefix)
            if decision.save:
                await self.save_answer("allowSandboxedCommands", prefix, emit, in_workspace=True)

    async def save_answer(
        self, key: str, item: str, emit: Emit, *, in_workspace: bool = False
    ) -> None:
        """Add `item` to the user's list setting `key`, for every folder or for this workspace.

        A notice says that it was saved, or warns that it was not. A run from a hub saves nothing.
        """
        if self.workspace.confined:
            return
        from soba.config.user_file import add_to_list

        home, folder = self._home or find_home(), self.workspace.root if in_workspace else None
        try:
            # Another session may hold the file's lock.
            await asyncio.to_thread(add_to_list, home, key, item, folder)
        except (ConfigError, StorageError) as error:
            message = f"`{item}` is allowed only for this session, as it was not saved. {error}"
            emit(Notice(code="approval_not_saved", message=message, level="warning"))
        else:
            where = " for this workspace" if in_workspace else ""
            message = f"Added `{item}` to `{key}`{where} in {home.config_file}."
            emit(Notice(code="approval_saved", message=message))

    def may_change_files(self, action: Action) -> bool:
        """Whether an allowed action could change the workspace, and so needs a snapshot."""
        if isinstance(action, ShellCommandAction):
            can_write = self.level.can_write or action.no_sandbox_reason is not None
            return can_write and not is_read_only(action.command)
        if isinstance(action, JobInputAction):
            return action.can_write
        return isinstance(action, FileEditAction | McpCallAction)

    def readable(self, path: str) -> Path:
        """Resolve a path to read in the session's folders, or in `full` mode anywhere.

        Raises ToolError for any other.
        """
        if self.level.restricted:
            return self.workspace.readable(path)
        return self.workspace.refuse_private(self.workspace.locate(path), path)

    def writable(self, path: str) -> Path:
        """Resolve a path that a tool wants to write. Raises ToolError if it may not."""
        return self.require_writable(self.workspace.locate(path), path)

    def require_writable(self, target: Path, path: str) -> Path:
        """Check, as `writable` does, a `path` that has been resolved to `target`."""
        if not self.level.can_write:
            raise ToolRefused(self.level.explain(READ_ONLY_FILES))
        self.workspace.refuse_private(target, path)
        return self.workspace.require_writable(target, path) if self.level.restricted else target
