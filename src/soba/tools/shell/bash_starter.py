"""Starting a command or a program, with its variables and the care of protected paths."""

from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from soba.config.settings import Settings
from soba.core.events import Emit, Notice
from soba.core.secrets import Secrets
from soba.sandbox.backend import Sandbox
from soba.sandbox.protected_paths import ProtectedPathRestorer
from soba.sandbox.workspace import Workspace
from soba.system.programs import trusted_program
from soba.tools.network.proxy import CommandProxy
from soba.tools.shell import environment
from soba.tools.shell.long_command import bash_invocation
from soba.tools.shell.process import CommandProcess

if TYPE_CHECKING:
    from soba.tools.shell.launcher import CommandLauncher, PipedProcess
    from soba.tools.shell.private_files import PrivateFileGuard


class BashStarter:
    """Starts a session's commands, and undoes their changes to protected paths."""

    def __init__(
        self,
        workspace: Workspace,
        settings: Settings,
        key_variables: frozenset[str],
        secrets: Secrets,
        private: "PrivateFileGuard | None",
        notify: Emit,
    ) -> None:
        """`notify` must take events between runs too, as a job can outlive its run."""
        self._workspace = workspace
        self._settings = settings
        self._key_variables = key_variables
        self._secrets = secrets
        self._private = private
        self._emit = notify
        self._bash: str | None = None
        self._warned_of_withheld_keys = False
        self._restorer = ProtectedPathRestorer(workspace)
        self.on_undone: Callable[[], None] = lambda: None
        """Called when a change to a protected path has been undone."""

    @property
    def running_in_sandbox(self) -> int:
        """How many sandboxed commands and programs are running."""
        return self._restorer.running_commands

    @cached_property
    def _launcher(self) -> "CommandLauncher":
        from soba.tools.shell.launcher import CommandLauncher

        return CommandLauncher(self._workspace.root, self._restorer)

    def environment(self) -> tuple[dict[str, str], list[str]]:
        """The variables for a command, and the names withheld because they hold keys."""
        variables, withheld = environment.base_environment(
            self._settings.command_env, self._key_variables, self._secrets
        )
        return variables | {"TMPDIR": str(self._workspace.temp)}, withheld

    async def start(
        self,
        command: str,
        sandbox: Sandbox | None,
        on_output: Callable[[bytes], None],
        emit: Emit,
        proxy: CommandProxy | None,
        *,
        background: bool = False,
    ) -> CommandProcess:
        """Start `command` in bash. Call `restore_after_command` when it has ended."""
        variables = await self._variables(sandbox, emit)
        if sandbox and proxy:
            sandbox = Sandbox(sandbox.backend, proxy.profile)
            variables = proxy.add_variables(variables)
        if background:  # or the log of a Python server stays empty
            variables["PYTHONUNBUFFERED"] = "1"

        self._bash = self._bash or trusted_program("bash", self._workspace.folders) or "/bin/bash"
        argv, stdin = bash_invocation(self._bash, command)
        return await self._launcher.start(
            argv, sandbox, variables, on_output, stdin=stdin, background=background
        )

    async def start_program(
        self,
        argv: Sequence[str],
        added: dict[str, str],
        folder: Path,
        sandbox: Sandbox,
        proxy: CommandProxy | None,
        resources: AsyncExitStack,
        *,
        is_server: bool,
    ) -> "PipedProcess":
        """Set up a sandbox for `argv`, which gets a command's variables and those in `added`.

        Closing `resources`, once it has ended, restores the protected paths.
        """
        variables = await self._variables(sandbox, self._emit, added)
        # uvx, by which many servers and hooks start, fails unless it can write there.
        variables.setdefault("UV_TOOL_DIR", str(self._workspace.temp / "cache" / "uv-tools"))
        if proxy:
            sandbox = Sandbox(sandbox.backend, proxy.profile)
            variables = proxy.add_variables(variables)
        piped = await self._launcher.start_piped(
            argv, variables, folder, sandbox, resources, is_server=is_server
        )
        resources.callback(self.restore_after_command, sandbox)
        return piped

    def restore_after_command(self, sandbox: Sandbox | None) -> str:
        """Restore protected paths, and describe what was undone. Call once per started process."""
        return self._warn_if_undone(self._restorer.leave() if sandbox else self._restorer.restore())

    def restore_protected_paths(self) -> None:
        """Undo what the running commands have done to protected paths."""
        self._warn_if_undone(self._restorer.restore())

    def close(self) -> None:
        """End what was kept for later commands."""
        if "_launcher" in vars(self):
            self._launcher.close()

    async def _variables(
        self, sandbox: Sandbox | None, emit: Emit, added: dict[str, str] | None = None
    ) -> dict[str, str]:
        variables, withheld = self.environment()
        variables |= added or {}
        if withheld and not self._warned_of_withheld_keys:
            self._warned_of_withheld_keys = True
            message = f"Commands do not get {', '.join(withheld)}: a key is never passed on."
            emit(Notice(code="key_withheld", message=message, level="warning"))
        if sandbox:
            variables = environment.private_caches(self._workspace.temp) | variables
            if self._private:
                variables = await self._private.environment(sandbox, variables)
            if not sandbox.backend.has_tmp:  # Java ignores TMPDIR
                java = f'"-Djava.io.tmpdir={self._workspace.temp}"'
                variables.setdefault("JAVA_TOOL_OPTIONS", java)
        return variables

    def _warn_if_undone(self, undone: str) -> str:
        if undone:
            self._emit(Notice(code="change_undone", message=undone, level="warning"))
            self.on_undone()
        return undone
