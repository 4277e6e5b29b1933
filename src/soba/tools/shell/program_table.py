"""The hooks and MCP servers of one session that run in the commands' sandbox."""

import asyncio
import os
import subprocess
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from soba.core.errors import ToolError
from soba.core.events import Emit, Event, Notice
from soba.policy.command_rules import program_names
from soba.policy.permissions import Permissions
from soba.policy.read_only_commands import is_read_only
from soba.sandbox.backend import SET_UP_SECONDS, Sandbox, SandboxBackend
from soba.sandbox.network_namespace import NetworkNamespace
from soba.sandbox.profile import SandboxProfile, hide_private_files, profile_for
from soba.system.timeouts import running_timeout
from soba.tools.network.proxy import SandboxProxy
from soba.tools.network.session_ports import RunningCommand, SessionPorts
from soba.tools.shell.bash_starter import BashStarter
from soba.tools.shell.guarded_mounts import GuardedMounts
from soba.tools.shell.sandboxed_program import SandboxedProgram

if TYPE_CHECKING:
    from soba.tools.shell.private_files import PrivateFileGuard

_RESTORE_SECONDS = 1.0
_NO_SANDBOX = "It runs only in the sandbox, and no sandbox is in force. `soba doctor` says why."
_SESSION_ENDED = "the session has ended"


class ProgramTable:
    """Starts a session's sandboxed programs, and ends those that are left when it ends.

    A server lasts as long as the session, so the user cannot stop it as they would a job. Soba
    stops it whenever it is in the way, and its owner starts it again for the next call.
    """

    def __init__(
        self,
        *,
        permissions: Permissions,
        starter: BashStarter,
        proxy: SandboxProxy,
        ports: SessionPorts,
        private: "PrivateFileGuard | None",
        find_network: Callable[[SandboxBackend, Emit], Awaitable[NetworkNamespace | None]],
        notify: Emit,
    ) -> None:
        self._permissions = permissions
        self._starter = starter
        self._proxy = proxy
        self._ports = ports
        self._private = private
        self._find_network = find_network
        self._notify = notify
        self.running: set[SandboxedProgram] = set()
        self._servers: set[SandboxedProgram] = set()
        self._starting: set[asyncio.Future[None]] = set()
        self._reported: set[str] = set()
        self._restore_timer: asyncio.TimerHandle | None = None
        self._is_closed = False
        starter.on_undone = self._stop_servers_after_undo

    async def start(
        self,
        argv: Sequence[str],
        variables: dict[str, str],
        folder: Path,
        name: str,
        *,
        is_server: bool,
    ) -> SandboxedProgram:
        """See `BashTool.start_program`."""
        self._starting.add(starting := asyncio.get_running_loop().create_future())
        try:
            async with running_timeout(SET_UP_SECONDS):
                program = await self._start(argv, variables, folder, name, is_server=is_server)
        except (OSError, UnicodeError, subprocess.SubprocessError) as error:
            cause = str(error) or f"it was not ready after {SET_UP_SECONDS} s"
            raise ToolError(f"The sandbox could not be set up: {cause}.") from None
        finally:
            self._starting.discard(starting)
            starting.set_result(None)
        self.running.add(program)
        if is_server:
            self._servers.add(program)
            self._schedule_restore()
        program.ended.add_done_callback(lambda _: self._on_end(program, name))
        return program

    async def stop_servers_before(self, command: str, *, has_long_heredoc: bool) -> None:
        """Stop the servers that could spoil a command with no sandbox, until their next calls.

        Any could change a long here-document. And while one runs that can change git's control
        files, the command's own change to them would be undone.
        """
        servers = [one for one in self._servers if any(map(os.path.lexists, one.unenforced_paths))]
        is_escalated = self._permissions.level.restricted
        if has_long_heredoc:
            await _stop(self._servers)
        elif servers and (is_escalated or "git" in program_names(command)):
            await _stop(() if is_read_only(command) else servers)

    async def aclose(self) -> None:
        """End every program, including those that are starting."""
        self._is_closed = True
        if self._restore_timer:
            self._restore_timer.cancel()
        try:
            if self._starting:
                await asyncio.wait(self._starting)
            await _stop(self._servers)
        finally:
            for program in self.running:
                program.kill(_SESSION_ENDED)
        if self.running:
            await asyncio.wait([program.ended for program in self.running])

    async def _start(
        self,
        argv: Sequence[str],
        variables: dict[str, str],
        folder: Path,
        name: str,
        *,
        is_server: bool,
    ) -> SandboxedProgram:
        sandbox = await self._sandbox()
        profile = sandbox.profile
        self._starter.restore_protected_paths()
        async with AsyncExitStack() as resources:
            if self._private and not is_server:  # the marks hold for the user's own git too
                skipping = self._private.skipping_tracked(sandbox, self._notify)
                await resources.enter_async_context(skipping)
            resources.enter_context(self._ports.watch(RunningCommand("", name)))
            report = partial(self._report, name)
            if proxy := self._proxy.open_for_program(sandbox.backend, profile, name, report):
                resources.push_async_callback(proxy.aclose)
            piped = await self._starter.start_program(
                argv, variables, folder, sandbox, proxy, resources, is_server=is_server
            )
            mounts = GuardedMounts(profile, piped.mount_identities)
            can_write = profile.access(profile.folder) == "write"

            def find_stop_reason() -> str:
                if can_write and not self._permissions.level.can_write:
                    return "the mode became read-only"
                return mounts.describe_change()

            no_network = f"That sandbox ({sandbox.backend.name}) reaches no host."
            program = SandboxedProgram(
                piped,
                resources.pop_all(),
                find_stop_reason=find_stop_reason,
                is_current=partial(self._is_current, profile),
                network_notes=proxy.notes if proxy else [no_network],
            )
        # Anything can have changed while the sandbox was set up.
        if reason := _SESSION_ENDED if self._is_closed else find_stop_reason():
            program.kill(reason)
        else:
            piped.release()
        return program

    async def _sandbox(self) -> Sandbox:
        """The sandbox that a command would get now, were the mode not `full`."""
        if not (backend := await self._permissions.command_view.find_backend()):
            raise ToolError(_NO_SANDBOX)
        network = await self._find_network(backend, self._notify)
        sandbox = Sandbox(backend, replace(self._profile(), network=network))
        return await self._private.hide(sandbox, self._notify) if self._private else sandbox

    def _profile(self) -> SandboxProfile:
        permissions = self._permissions
        return profile_for(permissions.workspace, read_only=not permissions.level.can_write)

    def _is_current(self, profile: SandboxProfile) -> bool:
        """Whether the mode, the repositories and the private files are as `profile` has them."""
        try:
            now = hide_private_files(self._profile(), self._permissions.workspace)
        except ToolError:  # the next start reports it
            return False
        return now.entries == profile.entries

    def _report(self, name: str, event: Event) -> None:
        """Pass on an event of a program's proxy. A hook runs often, so a notice is given once."""
        if isinstance(event, Notice):
            event.message = f"{_capitalized(name)}: {event.message}"
            if event.message in self._reported:
                return
            self._reported.add(event.message)
        self._notify(event)

    def _on_end(self, program: SandboxedProgram, name: str) -> None:
        again = " It starts again for its next call." if program in self._servers else ""
        self.running.discard(program)
        self._servers.discard(program)
        if program.stop_reason and not self._is_closed:
            message = f"{_capitalized(name)} was stopped: {program.stop_reason}.{again}"
            self._notify(Notice(code="program_stopped", message=message, level="warning"))

    def _schedule_restore(self) -> None:
        if not (self._restore_timer or self._is_closed) and self._servers:
            loop = asyncio.get_running_loop()
            self._restore_timer = loop.call_later(_RESTORE_SECONDS, self._restore)

    def _restore(self) -> None:
        """Undo the servers' changes, as there may be no next command before the user runs git."""
        self._restore_timer = None
        self._schedule_restore()
        # A command's own change is left for its end, where its result tells the model.
        if self._starter.running_in_sandbox <= len(self.running):
            self._starter.restore_protected_paths()

    def _stop_servers_after_undo(self) -> None:
        """Let the user make the change again, if it was theirs."""
        for server in self._servers:
            if server.unenforced_paths:
                server.kill("changes to protected paths are undone while it runs")


async def _stop(servers: Iterable[SandboxedProgram]) -> None:
    await asyncio.gather(*(server.stop() for server in servers))


def _capitalized(name: str) -> str:
    return name[:1].upper() + name[1:]
