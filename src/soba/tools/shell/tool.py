"""The `bash` tool, which gets a command approved, runs it in the sandbox and reports the result."""

import subprocess
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from soba.config.settings import Settings
from soba.core.actions import ShellCommandAction
from soba.core.errors import ToolError
from soba.core.events import Emit, Notice
from soba.core.protocols import ToolContext, ToolResult, ToolSpec
from soba.core.secrets import Secrets
from soba.policy.command_rules import possible_commands
from soba.policy.git_commands import moves_whole_tree
from soba.policy.permissions import Permissions
from soba.sandbox.backend import Sandbox, SandboxBackend
from soba.sandbox.installation_protection import freeze_imports
from soba.sandbox.network_namespace import NetworkNamespace
from soba.sandbox.profile import profile_for
from soba.tools.network.proxy import SandboxProxy
from soba.tools.shell.bash_starter import BashStarter
from soba.tools.shell.job_table import JobTable
from soba.tools.shell.long_command import is_long, require_reviewable
from soba.tools.shell.output import SpillFiles
from soba.tools.shell.process import CommandProcess

if TYPE_CHECKING:
    from collections.abc import Sequence
    from pathlib import Path

    from soba.tools.network.session_ports import SessionPorts
    from soba.tools.shell.foreground import ForegroundRunner
    from soba.tools.shell.private_files import PrivateFileGuard
    from soba.tools.shell.program_table import ProgramTable
    from soba.tools.shell.sandboxed_program import SandboxedProgram


class _Arguments(msgspec.Struct, forbid_unknown_fields=True):
    command: str
    timeout: Annotated[float, msgspec.Meta(ge=0)] | None = None
    background: bool | None = None
    escalate: str | None = None


class BashTool:
    """The tool that runs the model's shell commands, in the foreground or the background."""

    read_only = False
    spec = short_spec = ToolSpec(
        "bash",
        "Run a command in a new shell in the workspace, with no terminal or input. "
        "What it starts ends with it.",
        {
            "type": "object",
            "properties": {
                "command": {"type": "string"},
                "timeout": {"type": "number", "description": "Seconds"},
                "background": {"type": "boolean", "description": "Keep running, as a job"},
                "escalate": {
                    "type": "string",
                    "description": "Only if it must leave a sandbox: why, for the user",
                },
            },
            "required": ["command"],
        },
    )

    def __init__(
        self,
        permissions: Permissions,
        settings: Settings,
        *,
        key_variables: frozenset[str],
        secrets: Secrets,
        notify: Emit,
    ) -> None:
        self._permissions = permissions
        self._workspace = permissions.workspace
        self._settings = settings
        self._secrets = secrets
        freeze_imports(self._workspace.folders)
        self._warned_of_no_sandbox = self._warned_of_no_network = False
        self._spill_files = SpillFiles(lambda: self._workspace.temp)
        self.jobs = JobTable(lambda: self._workspace.temp, secrets, self._spill_files, notify)
        self._proxy = SandboxProxy(permissions, self.spec.name, notify)
        self._private: PrivateFileGuard | None = None
        if self._workspace.private_files:
            from soba.tools.shell import private_files

            self._private = private_files.PrivateFileGuard(self._workspace)
        self._starter = BashStarter(
            self._workspace, settings, key_variables, secrets, self._private, notify
        )
        self._ports: SessionPorts | None = None
        self._programs: ProgramTable | None = None
        self._is_closed = False
        self._emit = notify
        """Tells the user, even between runs, as a job can outlive the run that started it."""

    @property
    def has_background(self) -> bool:
        """Whether a background command is still running."""
        return bool(self.jobs.running)

    @property
    def ports(self) -> "SessionPorts":
        """The forwarded services and the published ports of the sandbox's localhost."""
        if not self._ports:
            from soba.tools.network.session_ports import SessionPorts

            publish = self._settings.network.publish
            self._ports = SessionPorts(self._permissions, publish, self._emit)
        return self._ports

    @cached_property
    def _foreground(self) -> "ForegroundRunner":
        from soba.tools.shell.foreground import ForegroundRunner

        return ForegroundRunner(
            permissions=self._permissions,
            settings=self._settings,
            secrets=self._secrets,
            starter=self._starter,
            spill_files=self._spill_files,
            proxy=self._proxy,
            ports=self.ports,
            private=self._private,
            has_jobs=lambda: self.has_background,
        )

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        """Authorize and run one command. A background command returns once it has started."""
        args = msgspec.convert(arguments, _Arguments, strict=False)
        if not args.command.strip() or "\0" in args.command:
            raise ToolError("`command` cannot be blank or hold a NUL character.")
        require_reviewable(args.command)
        try:
            sandbox = await self._authorize(args, context)
            if not sandbox:
                await self._prepare_for_no_sandbox(args.command)
            self.restore_protected_paths()
            if sandbox and self._private:
                sandbox = await self._private.hide(sandbox, context.emit)
            if args.background:
                return await self._run_in_background(args, sandbox, context)
            return await self._foreground.run(args.command, args.timeout, sandbox, context)
        except (OSError, UnicodeError, subprocess.SubprocessError) as error:
            raise ToolError(f"Cannot run the command: {error}.") from None

    async def start_program(
        self,
        argv: "Sequence[str]",
        variables: dict[str, str],
        *,
        name: str,
        folder: "Path | None" = None,
        is_server: bool = False,
    ) -> "SandboxedProgram":
        """Start a hook or an MCP server in the commands' sandbox, whatever the mode.

        It gets `variables` on top of a command's environment, and starts in `folder` or else the
        workspace. `name` says what it is in messages, such as "the MCP server docs". A server is
        one that its owner starts again, so Soba may stop it between calls. Raises ToolError, for
        one if there is no sandbox.
        """
        if self._is_closed:
            raise ToolError("The session has ended.")
        if not self._programs:
            from soba.tools.shell.program_table import ProgramTable

            self._programs = ProgramTable(
                permissions=self._permissions,
                starter=self._starter,
                proxy=self._proxy,
                ports=self.ports,
                private=self._private,
                find_network=self._private_network,
                notify=self._emit,
            )
        folder = folder or self._workspace.root
        return await self._programs.start(argv, variables, folder, name, is_server=is_server)

    async def _prepare_for_no_sandbox(self, command: str) -> None:
        """Keep what runs in the sandbox from spoiling a command that has none."""
        has_heredoc = "<<" in command and is_long(command)
        if self._programs:
            await self._programs.stop_servers_before(command, has_long_heredoc=has_heredoc)
        has_programs = self._programs and self._programs.running
        if has_heredoc and (has_programs or any(job.sandbox for job in self.jobs.running)):
            raise ToolError(
                "Not run: bash passes a long here-document through $TMPDIR, where a sandboxed "
                "background command could change it. Stop the background commands first."
            )

    def command_environment(self) -> dict[str, str]:
        """The environment variables for the commands that Claude Code or Codex runs."""
        return self._starter.environment()[0]

    def restore_protected_paths(self) -> None:
        """Undo background commands' changes to protected paths, such as git's config and hooks.

        Call this before git may run outside the sandbox.
        """
        self._starter.restore_protected_paths()

    async def aclose(self) -> None:
        """Stop the jobs and the programs, which undoes their changes to protected paths."""
        self._is_closed = True
        await self.jobs.stop_all("the session ended")
        if self._programs:
            await self._programs.aclose()
        if self._ports:
            await self._ports.aclose()
        self._starter.close()
        self._proxy.close()
        self._permissions.command_view.close()

    async def _authorize(self, args: _Arguments, context: ToolContext) -> Sandbox | None:
        """Get any approval that the command needs, and return its sandbox, or None for none."""
        level, reason = self._permissions.level, (args.escalate or "").strip()
        if reason.lower() in ("false", "no", "none", "null"):  # small models write these for "no"
            reason = ""
        backend = no_sandbox_reason = None
        if reason:
            no_sandbox_reason = f"The model wants to run it outside the sandbox: {reason}"
        elif level.restricted and not (backend := await self._sandbox_backend(context)):
            no_sandbox_reason = "There is no sandbox to run it in."
        network = await self._private_network(backend, context.emit) if backend else None
        await context.authorize(
            ShellCommandAction(
                self.spec.name, args.command, no_sandbox_reason, escalation=bool(reason)
            )
        )
        if self._permissions.level.restricted and not level.restricted:
            return await self._authorize(args, context)  # the user has left `full` mode meanwhile
        if backend is None:
            return None
        # The mode can have become stricter while the approval was pending.
        read_only = not (level.can_write and self._permissions.level.can_write)
        profile = profile_for(self._workspace, read_only=read_only)
        if profile.partial_tree and moves_whole_tree(possible_commands(args.command)):
            raise ToolError(
                "Not run: the workspace is only part of its repository, and in the sandbox this "
                "git command would update that part alone. Run it again with `escalate`."
            )
        return Sandbox(backend, msgspec.structs.replace(profile, network=network))

    async def _sandbox_backend(self, context: ToolContext) -> SandboxBackend | None:
        backend = await self._permissions.command_view.find_backend()
        if not (backend or self._workspace.confined or self._warned_of_no_sandbox):
            self._warned_of_no_sandbox = True
            message = "No sandbox is in force, so every command asks. `soba doctor` says why."
            context.emit(Notice(code="no_sandbox", message=message, level="warning"))
        return backend

    async def _private_network(
        self, backend: SandboxBackend, emit: Emit
    ) -> NetworkNamespace | None:
        view = self._permissions.command_view
        network = await view.find_network()
        is_expected = backend.localhost == "private" and not self._workspace.confined
        if is_expected and not (network or self._warned_of_no_network):
            self._warned_of_no_network = True
            message = (
                "Commands reach no host, and each has a localhost of its own: "
                f"{view.no_network_reason.rstrip('.')}."
            )
            emit(Notice(code="no_network", message=message, level="warning"))
        return network

    async def _run_in_background(
        self, args: _Arguments, sandbox: Sandbox | None, context: ToolContext
    ) -> ToolResult:
        job = self.jobs.create(args.command, sandbox)
        ceiling = self._settings.bash_max_timeout_seconds

        async def launch() -> CommandProcess:
            if sandbox:
                from soba.tools.shell.job_ports import watch_job_ports

                watch_job_ports(job, context.call_id, self.ports)
                if self._private:
                    from soba.tools.shell.private_files import JobPrivateFileGuard

                    job.private = JobPrivateFileGuard(self._private, sandbox, job.emit)
                    job.resources.push_async_callback(job.private.aclose)
                    await job.private.prepare(args.command)
                job.proxy = self._proxy.open(
                    sandbox.backend, sandbox.profile, args.command, context, job.add_note
                )
            if job.proxy:
                job.resources.push_async_callback(job.proxy.aclose)
            return await self._starter.start(
                job.probe.script, sandbox, job.on_output, context.emit, job.proxy, background=True
            )

        return await self.jobs.start(
            job,
            launch,
            lambda: self._starter.restore_after_command(sandbox),
            seconds=min(args.timeout, ceiling) if args.timeout else float("inf"),
            limit=min(self._settings.limits.command_output_bytes, context.max_bytes),
        )
