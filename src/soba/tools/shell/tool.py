"""The `bash` tool, which gets a command approved, runs it in the sandbox and reports the result."""

import asyncio
import re
import subprocess
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, closing, nullcontext
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from soba.config.settings import Settings, ToolLimits
from soba.core.actions import ShellCommandAction
from soba.core.errors import ToolError
from soba.core.events import Emit, Notice, ToolOutput
from soba.core.messages import ToolEffect
from soba.core.protocols import ToolContext, ToolResult, ToolSpec
from soba.core.secrets import Secrets
from soba.core.text import head_and_tail
from soba.policy.command_rules import possible_commands
from soba.policy.git_commands import moves_whole_tree
from soba.policy.permissions import Permissions
from soba.sandbox.backend import SandboxBackend
from soba.sandbox.installation_protection import freeze_imports
from soba.sandbox.profile import profile_for
from soba.sandbox.protected_paths import ProtectedPathRestorer
from soba.system.programs import trusted_program
from soba.tools.network.proxy import CommandProxy, SandboxProxy
from soba.tools.shell import environment
from soba.tools.shell.job_table import JobTable
from soba.tools.shell.launcher import CommandLauncher, Sandbox
from soba.tools.shell.long_command import bash_invocation, is_long, require_reviewable
from soba.tools.shell.output import OutputCapture, SpillFiles
from soba.tools.shell.process import CommandProcess

if TYPE_CHECKING:
    from soba.tools.network.session_ports import SessionPorts
    from soba.tools.shell.private_files import PrivateFileGuard
    from soba.tools.shell.rendered_output import RenderedOutput
    from soba.tools.shell.stage_probe import StageProbe

_INTERRUPTED_NOTE_BYTES = 200
_OVERWRITTEN = "Carriage returns or backspaces overwrote some text. `| cat -v` shows it."
_DEFAULT_PREVIEW_BYTES = 128 << 10
"""The default limit on output spares the model's context, which the user's preview does not use."""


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
        self._key_variables = key_variables
        self._secrets = secrets
        freeze_imports(self._workspace.folders)
        self._warned_of_no_sandbox = False
        self._bash: str | None = None
        self._warned_of_withheld_keys = False
        self._spill_files = SpillFiles(lambda: self._workspace.temp)
        self.jobs = JobTable(lambda: self._workspace.temp, secrets, self._spill_files, notify)
        self._restorer = ProtectedPathRestorer(self._workspace)
        self._launcher = CommandLauncher(self._workspace.root, self._restorer)
        self._proxy = SandboxProxy(permissions, self.spec.name, notify)
        self._private: PrivateFileGuard | None = None
        if self._workspace.private_files:
            from soba.tools.shell import private_files

            self._private = private_files.PrivateFileGuard(self._workspace)
        self._ports: SessionPorts | None = None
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

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        """Authorize and run one command. A background command returns once it has started."""
        args = msgspec.convert(arguments, _Arguments, strict=False)
        if not args.command.strip() or "\0" in args.command:
            raise ToolError("`command` cannot be blank or hold a NUL character.")
        require_reviewable(args.command)
        try:
            sandbox = await self._authorize(args, context)
            if not sandbox and is_long(args.command):
                self._refuse_exposed_heredoc(args.command)
            self.restore_protected_paths()
            if sandbox and self._private:
                sandbox = await self._private.hide(sandbox, context.emit)
            if args.background:
                return await self._run_in_background(args, sandbox, context)
            from soba.tools.shell.stage_probe import StageProbe

            # A shell with no sandbox must not write where a sandboxed command could put a link.
            folder = self._workspace.temp if sandbox else None
            async with AsyncExitStack() as stack:
                probe = stack.enter_context(closing(StageProbe(args.command, folder)))
                if sandbox and self._private:
                    skipping = self._private.skipping_tracked(sandbox, context.emit)
                    await stack.enter_async_context(skipping)
                proxy = None
                if sandbox and (
                    proxy := self._proxy.open(
                        sandbox.backend, sandbox.profile, args.command, context
                    )
                ):
                    stack.push_async_callback(proxy.aclose)
                return await self._run_in_foreground(args, sandbox, probe, context, proxy)
        except (OSError, UnicodeError, subprocess.SubprocessError) as error:
            raise ToolError(f"Cannot run the command: {error}.") from None

    def _refuse_exposed_heredoc(self, command: str) -> None:
        """Keep a sandboxed command from changing a long here-document that has no sandbox."""
        if "<<" in command and any(job.sandbox for job in self.jobs.running):
            raise ToolError(
                "Not run: bash passes a long here-document through $TMPDIR, where a sandboxed "
                "background command could change it. Stop the background commands first."
            )

    def command_environment(self) -> dict[str, str]:
        """The environment variables for the commands that Claude Code or Codex runs."""
        return self._environment()[0]

    def _environment(self) -> tuple[dict[str, str], list[str]]:
        """The variables for a command, and the names withheld because they hold keys."""
        variables, withheld = environment.base_environment(
            self._settings.command_env, self._key_variables, self._secrets
        )
        return variables | {"TMPDIR": str(self._workspace.temp)}, withheld

    def restore_protected_paths(self) -> None:
        """Undo background commands' changes to protected paths, such as git's config and hooks.

        Call this before git may run outside the sandbox.
        """
        self._warn_if_undone(self._restorer.restore())

    def _warn_if_undone(self, undone: str) -> str:
        if undone:
            self._emit(Notice(code="change_undone", message=undone, level="warning"))
        return undone

    async def aclose(self) -> None:
        """Stop the background commands, which undoes their changes to protected paths."""
        await self.jobs.stop_all("the session ended")
        if self._ports:
            await self._ports.aclose()
        self._launcher.close()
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
        network = await self._permissions.command_view.find_network() if backend else None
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

    async def _start(
        self,
        args: _Arguments,
        sandbox: Sandbox | None,
        on_output: Callable[[bytes], None],
        context: ToolContext,
        proxy: CommandProxy | None,
    ) -> CommandProcess:
        variables, withheld = self._environment()
        if withheld and not self._warned_of_withheld_keys:
            self._warned_of_withheld_keys = True
            message = f"Commands do not get {', '.join(withheld)}: a key is never passed on."
            context.emit(Notice(code="key_withheld", message=message, level="warning"))
        if sandbox:
            variables = environment.private_caches(self._workspace.temp) | variables
            if self._private:
                variables = await self._private.environment(sandbox, variables)
            if not sandbox.backend.has_tmp:  # Java ignores TMPDIR
                java = f'"-Djava.io.tmpdir={self._workspace.temp}"'
                variables.setdefault("JAVA_TOOL_OPTIONS", java)
        if sandbox and proxy:
            sandbox, variables = (
                Sandbox(sandbox.backend, proxy.profile),
                proxy.add_variables(variables),
            )
        if args.background:  # or the log of a Python server stays empty
            variables["PYTHONUNBUFFERED"] = "1"

        self._bash = self._bash or trusted_program("bash", self._workspace.folders) or "/bin/bash"
        argv, stdin = bash_invocation(self._bash, args.command)
        return await self._launcher.start(
            argv, sandbox, variables, on_output, stdin=stdin, background=bool(args.background)
        )

    def _restore_after_command(self, sandbox: Sandbox | None) -> str:
        """Restore protected paths, and describe what was undone. Call once per started process."""
        return self._warn_if_undone(self._restorer.leave() if sandbox else self._restorer.restore())

    async def _run_in_foreground(
        self,
        args: _Arguments,
        sandbox: Sandbox | None,
        probe: "StageProbe",
        context: ToolContext,
        proxy: CommandProxy | None,
    ) -> ToolResult:
        from soba.tools.network.session_ports import RunningCommand
        from soba.tools.shell import sandbox_errors
        from soba.tools.shell.stage_failures import PipelineVerdict, judge_pipeline

        limits, ceiling = self._settings.limits, self._settings.bash_max_timeout_seconds
        seconds = min(args.timeout or limits.command_timeout_ms / 1000, ceiling)
        limit = min(limits.command_output_bytes, context.max_bytes)
        capture, started = OutputCapture(limit, self._spill_files), time.time()
        try:
            probed = msgspec.structs.replace(args, command=probe.script)
            running = RunningCommand(context.call_id, args.command)
            with self.ports.watch(running) if sandbox else nullcontext():
                code, output, undone = await self._capture(
                    probed, sandbox, seconds, capture, context, proxy
                )
            sample, lines = capture.sample(), output.lines_read
            verdict = judge_pipeline(probe, sample, lines) if code == 0 else PipelineVerdict()
            code = verdict.exit_code or code
            notes = [undone] if undone else []
            if output.has_overwritten and _prints_data(args.command):
                notes.append(_OVERWRITTEN)
            outcome = sandbox_errors.CommandOutcome(
                command=args.command,
                output=sample,
                code=code,
                final_stages_known=verdict.stages_known,
                started=started,
                used_proxy=bool(proxy and proxy.was_used),
                has_server=self.has_background or bool(self._permissions.open_local_ports()),
            )
            if sandbox and self._private:
                note, outcome = self._private.explain(outcome, sandbox)
                notes += filter(None, [note])
            hints = self.ports.hints(running, sample, failed=code != 0) if sandbox else []
            if hints := [*(proxy.notes if proxy else ()), *hints]:
                notes += hints
            elif sandbox and sandbox_errors.sandbox_is_likely_cause(outcome, sandbox.profile):
                notes.append(sandbox_errors.sandbox_hint(sandbox, has_proxy=bool(proxy)))
            if code is None:
                more = "a larger `timeout` or " if seconds < ceiling else ""
                notes.append(f"Timed out after {seconds:g} s. For longer, use {more}`background`.")
            elif verdict.notes:
                notes += verdict.notes
            elif code:
                notes.append(f"Exit code {code}.")
            footer = "".join(f"\n[{note}]" for note in notes)
            footer = head_and_tail(footer, max(limit * 2 // 3, 64))
            text = capture.text(limit - len(footer.encode()))
        except asyncio.CancelledError:
            context.keep_output(capture.text(max(limit - _INTERRUPTED_NOTE_BYTES, limit // 2)))
            raise
        finally:
            capture.close()
        if footer:
            text = text.removesuffix("\n") + footer if text else footer.lstrip()
        # Only a limit too small for the notes alone is still exceeded; the exit code comes last.
        return ToolResult(
            (text or "[No output.]").encode(errors="replace")[-limit:].decode(errors="ignore"),
            is_error=code != 0 or bool(undone),
            effect=ToolEffect(
                command=args.command, exit_code=code, exit_code_hidden=verdict.uncertain
            ),
        )

    async def _capture(
        self,
        args: _Arguments,
        sandbox: Sandbox | None,
        seconds: float,
        capture: OutputCapture,
        context: ToolContext,
        proxy: CommandProxy | None,
    ) -> tuple[int | None, "RenderedOutput", str]:
        """Run a command into `capture`, and show the user its output meanwhile.

        It returns the exit code, the finished output, and a note of what was undone.
        """
        from soba.tools.shell.live_preview import LivePreview
        from soba.tools.shell.rendered_output import RenderedOutput

        limit = self._settings.limits.command_output_bytes
        if limit == ToolLimits().command_output_bytes:
            limit = _DEFAULT_PREVIEW_BYTES
        preview = LivePreview(
            min(limit, context.max_bytes),
            lambda text: context.emit(ToolOutput(call_id=context.call_id, text=text)),
        )

        def on_text(text: str) -> None:
            capture.add(text)
            preview.add(text)

        def on_output(chunk: bytes) -> None:
            output.feed(chunk)
            preview.schedule(output.screen)

        output = RenderedOutput(self._secrets, self._spill_files, on_text)
        process = await self._start(args, sandbox, on_output, context, proxy)
        try:
            code = await (proxy.wait(process.wait, seconds) if proxy else process.wait(seconds))
        finally:
            try:
                await process.end()
            finally:
                undone = self._restore_after_command(sandbox)
                output.finish()
                preview.finish()
        if proxy:
            await proxy.aclose()  # which completes its notes
        return code, output, undone

    async def _run_in_background(
        self, args: _Arguments, sandbox: Sandbox | None, context: ToolContext
    ) -> ToolResult:
        job = self.jobs.create(args.command, sandbox)
        probed = msgspec.structs.replace(args, command=job.probe.script)
        ceiling = self._settings.bash_max_timeout_seconds

        async def launch() -> CommandProcess:
            if sandbox:
                from soba.tools.shell.job_ports import watch_job_ports

                watch_job_ports(job, context.call_id, self.ports)
                job.proxy = self._proxy.open(
                    sandbox.backend, sandbox.profile, args.command, context, job.add_note
                )
            if job.proxy:
                job.resources.push_async_callback(job.proxy.aclose)
            return await self._start(probed, sandbox, job.on_output, context, job.proxy)

        return await self.jobs.start(
            job,
            launch,
            lambda: self._restore_after_command(sandbox),
            seconds=min(args.timeout, ceiling) if args.timeout else float("inf"),
            limit=min(self._settings.limits.command_output_bytes, context.max_bytes),
        )


def _prints_data(command: str) -> bool:
    """Whether a command only runs programs such as `cat` and `awk`, and draws no progress."""
    from soba.policy.check_commands import only_looks
    from soba.policy.shell_structure import simple_commands

    return not re.search(r"\\[rb]", command) and all(
        only_looks(one.words) or one.words[0] in ("paste", "join", "comm")
        for one in simple_commands(command)
    )
