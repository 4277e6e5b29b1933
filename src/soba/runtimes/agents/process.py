"""An agent's command-line program, run as a child process that exchanges JSON lines."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from soba.core.errors import ModelError
from soba.core.text import strip_control_characters
from soba.system.process import send_signal, start_process, stop_process
from soba.system.reaper import OrphanReaper

_MAX_LINE_BYTES = 64 << 20
_STDERR_TAIL_BYTES = 2000
_UNREAD_TAIL_BYTES = 1 << 20
_GRACE_SECONDS = 3


class AgentProcess:
    """A running agent program, which sends and receives one JSON object per line."""

    def __init__(self, process: asyncio.subprocess.Process, name: str, marker: str = "") -> None:
        self.process = process
        self.marker = marker
        """The value of the variable by which its descendants are found, if it has one."""
        self._name = name
        self._stderr_tail = b""
        self._unread_tail = b""
        self._stderr_reader = asyncio.create_task(self._read_stderr())

    def send(self, message: object) -> None:
        """Write one message. If the child has exited, the next `receive` reports that."""
        assert self.process.stdin
        if not self.process.stdin.is_closing():
            self.process.stdin.write(msgspec.json.encode(message) + b"\n")

    async def receive(self) -> dict[str, Any]:
        """Return the next JSON object, skipping other lines.

        Raises ModelError once the child ends.
        """
        assert self.process.stdout
        try:
            while line := await self.process.stdout.readline():
                with contextlib.suppress(ValueError, RecursionError):
                    return _decode(line)
        except ValueError as error:
            raise ModelError("runtime", f"{self._name} sent a line of over 64 MiB.") from error
        await asyncio.wait([self._stderr_reader], timeout=1)
        lines = (
            strip_control_characters(self._stderr_tail.decode(errors="replace"))
            .strip()
            .splitlines()
        )
        raise ModelError("runtime", f"{self._name} ended early. {' '.join(lines[-3:])}".strip())

    async def stop(self) -> None:
        """End the agent's process group with TERM, and with KILL only after a grace period.

        An agent ends its own commands on TERM, so a cancel does not cut that time short.
        """
        assert self.process.stdin
        self.process.stdin.close()
        await stop_process(
            partial(send_signal, self.process.pid, group=True),
            self._drain,
            term_timeout=_GRACE_SECONDS,
            kill_timeout=_GRACE_SECONDS,
            kill_on_cancel=False,
        )
        self._stderr_reader.cancel()

    def unread_messages(self) -> Iterator[dict[str, Any]]:
        """After `stop`, yield the last JSON objects that the agent sent and nobody received."""
        for line in self._unread_tail.splitlines():
            with contextlib.suppress(ValueError, RecursionError):
                yield _decode(line)

    async def _drain(self) -> None:
        assert self.process.stdout
        while chunk := await self.process.stdout.read(1 << 16):
            self._unread_tail = (self._unread_tail + chunk)[-_UNREAD_TAIL_BYTES:]
        await self.process.wait()

    async def _read_stderr(self) -> None:
        assert self.process.stderr
        while chunk := await self.process.stderr.read(1 << 16):
            self._stderr_tail = (self._stderr_tail + chunk)[-_STDERR_TAIL_BYTES:]


def _decode(line: bytes) -> dict[str, Any]:
    """Decode a JSON object. Half of a surrogate pair, which msgspec refuses, becomes U+FFFD.

    Claude Code passes on such a half from the model, and would wait for ever for an answer.
    """
    try:
        return msgspec.json.decode(line, type=dict[str, Any])
    except msgspec.DecodeError:
        text = json.dumps(json.loads(line), ensure_ascii=False)
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return msgspec.json.decode(text, type=dict[str, Any])


@contextlib.asynccontextmanager
async def start_agent_process(
    name: str,
    command: Sequence[str],
    environment: Mapping[str, str],
    folder: Path,
    marker_variable: str = "",
) -> AsyncIterator[AgentProcess]:
    """Run an agent program in its own session until the block ends, or Soba is killed.

    With a `marker_variable`, whatever has inherited that variable is killed then too. Raises
    ModelError, which calls the program `name`, if it cannot start.
    """
    async with contextlib.AsyncExitStack() as stack:
        try:
            # An agent that is waiting for its model does not notice that its input has closed.
            reaper = OrphanReaper(_GRACE_SECONDS)
            if marker := marker_variable and reaper.new_marker():
                environment = {**environment, marker_variable: marker}
                stack.push_async_callback(
                    lambda: asyncio.shield(asyncio.to_thread(reaper.kill_all))
                )
            else:
                stack.callback(reaper.close)
            process = await start_process(
                *command,
                cwd=folder,
                env=environment,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                limit=_MAX_LINE_BYTES,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            raise ModelError("runtime", f"Cannot start {name}: {error}.") from error
        reaper.watch(process.pid)
        stack.callback(reaper.forget, process.pid)
        child = AgentProcess(process, name, marker)
        try:
            yield child
        finally:
            # A cancel that comes this late must neither skip the KILL nor leave the pipes open.
            stopping = asyncio.create_task(child.stop())
            try:
                await asyncio.shield(stopping)
            finally:
                await stopping
