"""The `bash` tool, which gets a command approved, runs it in the sandbox and reports the result."""

import asyncio
import subprocess
import time
from collections import deque
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from soba.config.settings import Settings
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
from soba.sandbox.backend_selection import BackendSelection, requested_backend, select_backend
from soba.sandbox.file_identity import file_identities
from soba.sandbox.installation_protection import freeze_imports
from soba.sandbox.profile import profile_for
from soba.sandbox.protected_paths import ProtectedPathRestorer
from soba.system.programs import trusted_program
from soba.tools.shell import environment
from soba.tools.shell.launcher import CommandLauncher, Sandbox
from soba.tools.shell.output import CommandOutputFile, OutputCapture, OutputMasker
from soba.tools.shell.process import CommandProcess
from soba.tools.shell.sandbox_errors import sandbox_is_likely_cause

if TYPE_CHECKING:
    from soba.tools.shell.stage_probe import StageProbe

_MAX_SPILL_FILES = 16
_POLL_SECONDS = 0.1
_INTERRUPTED_NOTE_BYTES = 200
_PROTECTED_PATH_REPLACED = (
    "A background command was stopped: git's controls, .soba/ or the user's settings were changed "
    "outside its sandbox, which could then no longer keep them read-only."
)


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
        "Run a command in a new shell in the workspace, with no terminal or input. It may be "
        "sandboxed: no network, and writes only to the workspace and $TMPDIR. "
        "Whatever it starts ends with it.",
        {
            "type": "object",
            "properties": {
                "command": {"type": "string"},
                "timeout": {"type": "number", "description": "Seconds"},
                "background": {"type": "boolean", "description": "Keep running, with a log file"},
                "escalate": {
                    "type": "string",
                    "description": "Only if it must leave the sandbox: the reason, for the user",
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
    ) -> None:
        """Raises ConfigError for a bad SOBA_SANDBOX."""
        self._permissions = permissions
        self._workspace = permissions.workspace
        self._settings = settings
        self._key_variables = key_variables
        self._secrets = secrets
        freeze_imports(self._workspace.folders)
        self._requested_backend = requested_backend()
        self._backend_selection: BackendSelection | None = None
        self._bash: str | None = None
        self._warned_of_withheld_keys = False
        self._spill_files: deque[Path] = deque()
        self._background: set[asyncio.Task[None]] = set()
        self._restorer = ProtectedPathRestorer(self._workspace)
        self._launcher = CommandLauncher(self._workspace.root, self._restorer)
        self._emit: Emit = lambda event: None
        """Emits to the latest run, as a background command can outlive the run that started it."""

    @property
    def has_background(self) -> bool:
        """Whether a background command is still running."""
        return any(not task.done() for task in self._background)

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        """Authorize and run one command. A background command returns as soon as it starts."""
        args = msgspec.convert(arguments, _Arguments, strict=False)
        if not args.command.strip() or "\0" in args.command:
            raise ToolError("`command` cannot be blank or hold a NUL character.")
        self._emit = context.emit
        try:
            sandbox = await self._authorize(args, context)
            self.restore_protected_paths()
            if args.background:
                return await self._run_in_background(args, sandbox, context)
            from soba.tools.shell.stage_probe import StageProbe

            # A shell with no sandbox must not write where a sandboxed command could put a link.
            folder = self._workspace.temp if sandbox else None
            with closing(StageProbe(args.command, folder)) as probe:
                return await self._run_in_foreground(args, sandbox, probe, context)
        except (OSError, UnicodeError, subprocess.SubprocessError) as error:
            raise ToolError(f"Cannot run the command: {error}.") from None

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
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)
        self._launcher.close()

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
        return Sandbox(backend, profile)

    async def _sandbox_backend(self, context: ToolContext) -> SandboxBackend | None:
        if self._backend_selection is None:
            profile = profile_for(self._workspace)
            self._backend_selection = await asyncio.to_thread(
                select_backend, profile, self._requested_backend
            )
            backend = self._backend_selection.backend
            if backend and self._workspace.confined and not backend.can_confine_reads:
                self._backend_selection = msgspec.structs.replace(
                    self._backend_selection, backend=None
                )
            if backend is None:
                message = "No sandbox is in force, so every command asks. `soba doctor` says why."
                context.emit(Notice(code="no_sandbox", message=message, level="warning"))
        return self._backend_selection.backend

    async def _start(
        self, args: _Arguments, sandbox: Sandbox | None, output: OutputMasker, context: ToolContext
    ) -> CommandProcess:
        variables, withheld = self._environment()
        if withheld and not self._warned_of_withheld_keys:
            self._warned_of_withheld_keys = True
            message = f"Commands do not get {', '.join(withheld)}: a key is never passed on."
            context.emit(Notice(code="key_withheld", message=message, level="warning"))
        if sandbox:
            variables = environment.private_caches(self._workspace.temp) | variables
            if not sandbox.backend.has_tmp:  # Java ignores TMPDIR
                java = f'"-Djava.io.tmpdir={self._workspace.temp}"'
                variables.setdefault("JAVA_TOOL_OPTIONS", java)
        if args.background:  # or the log of a Python server stays empty
            variables["PYTHONUNBUFFERED"] = "1"

        self._bash = self._bash or trusted_program("bash", self._workspace.folders) or "/bin/bash"
        argv = [self._bash, "-c", args.command, "bash"]
        return await self._launcher.start(argv, sandbox, variables, output.feed)

    def _restore_after_command(self, sandbox: Sandbox | None) -> str:
        """Restore protected paths, and describe what was undone. Call once per started process."""
        return self._warn_if_undone(self._restorer.leave() if sandbox else self._restorer.restore())

    async def _run_in_foreground(
        self, args: _Arguments, sandbox: Sandbox | None, probe: "StageProbe", context: ToolContext
    ) -> ToolResult:
        from soba.tools.shell.stage_failures import PipelineVerdict, judge_pipeline

        limits, ceiling = self._settings.limits, self._settings.bash_max_timeout_seconds
        seconds = min(args.timeout or limits.command_timeout_ms / 1000, ceiling)
        limit = preview = min(limits.command_output_bytes, context.max_bytes)
        capture = OutputCapture(limit, self._workspace.temp)

        def on_output(text: str) -> None:
            nonlocal preview
            capture.add(text)
            if preview > 0:
                shown = text.encode()[:preview]
                preview -= len(shown)
                context.emit(
                    ToolOutput(call_id=context.call_id, text=shown.decode(errors="ignore"))
                )

        output = OutputMasker(self._secrets, on_output)
        probed = msgspec.structs.replace(args, command=probe.script)
        process = await self._start(probed, sandbox, output, context)
        try:
            try:
                code = await process.wait(seconds)
            finally:
                try:
                    await process.end()
                finally:
                    undone = self._restore_after_command(sandbox)
                    output.finish()

            verdict = judge_pipeline(probe, capture) if code == 0 else PipelineVerdict()
            code = verdict.exit_code or code
            notes = [undone] if undone else []
            if sandbox and sandbox_is_likely_cause(
                args.command, capture.sample(), code, sandbox.profile
            ):
                notes.append(self._sandbox_hint(sandbox))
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
            self._close_capture(capture)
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

    def _sandbox_hint(self, sandbox: Sandbox) -> str:
        """Explain the sandbox's limits to the model, after a failure that they may have caused."""
        read_only = sandbox.profile.writable == (self._workspace.temp,)
        installed = sandbox.profile.installed if sandbox.backend.can_protect_subpaths else ()
        return " ".join(
            [
                "The sandbox may have caused a failure: it has no network, hides credentials, and",
                "in read-only mode allows writes only to $TMPDIR."
                if read_only
                else "allows writes only to the workspace (not git's config or hooks) and $TMPDIR.",
                *sandbox.backend.limits,
                *(f"Soba runs from {path}, so that is read-only." for path in installed),
                *([] if read_only else ["If the task needs more, run it again with `escalate`."]),
            ]
        )

    def _close_capture(self, capture: OutputCapture) -> None:
        """Close a capture, keeping only the latest spill files: temp is often held in memory."""
        capture.close()
        if capture.spill:
            self._spill_files.append(capture.spill.path)
        if len(self._spill_files) > _MAX_SPILL_FILES:
            with suppress(OSError):
                self._spill_files.popleft().unlink()

    async def _run_in_background(
        self, args: _Arguments, sandbox: Sandbox | None, context: ToolContext
    ) -> ToolResult:
        log = CommandOutputFile(self._workspace.temp, "background-")
        output = OutputMasker(self._secrets, log.append_rotating)
        try:
            process = await self._start(args, sandbox, output, context)
        except BaseException:
            log.close()
            raise
        ceiling = self._settings.bash_max_timeout_seconds
        seconds = min(args.timeout, ceiling) if args.timeout else float("inf")
        task = asyncio.create_task(
            self._supervise_background(process, sandbox, output, log, seconds)
        )
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        await asyncio.sleep(0)  # a task that is cancelled before its first step cleans nothing up

        text = f"Running in the background. Its log is {log.path}\nTo stop it, delete the log."
        if sandbox:
            text += " It is sandboxed, so nothing else can connect to its ports."
        return ToolResult(text, effect=ToolEffect(command=args.command, background=True))

    async def _supervise_background(
        self,
        process: CommandProcess,
        sandbox: Sandbox | None,
        output: OutputMasker,
        log: CommandOutputFile,
        seconds: float,
    ) -> None:
        """Wait until a background command exits, times out or must be stopped, then clean up.

        One sandboxed command cannot signal another, so deleting the log is how the model stops it.
        """
        deadline, code, notes = time.monotonic() + seconds, None, []
        try:
            protected = sandbox.profile.guarded_mount_points() if sandbox else set()
            mounted = {
                path: found for path, found in process.mount_identities.items() if path in protected
            }
            while code is None and not log.deleted and time.monotonic() < deadline:
                if file_identities(mounted) != mounted:
                    notes.append(_PROTECTED_PATH_REPLACED)
                    self._emit(
                        Notice(
                            code="command_stopped",
                            message=_PROTECTED_PATH_REPLACED,
                            level="warning",
                        )
                    )
                    break
                code = await process.wait(_POLL_SECONDS)
        finally:
            try:
                await process.end()
                output.finish()
            finally:
                notes += [
                    self._restore_after_command(sandbox),
                    "Stopped." if code is None else f"Exit code {code}.",
                ]
                log.append_rotating("".join(f"\n[{note}]" for note in notes if note) + "\n")
                log.close()
