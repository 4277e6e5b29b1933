"""A hook through which Codex shows Soba each command and patch before it runs.

Codex asks about none that stay in its sandbox, so the user's command rules would not see them. If
the user has hooks of their own, Codex also waits here at their other events, and for every tool.
"""

import asyncio
import contextlib
import json
import os
import shlex
import sys
from collections.abc import AsyncIterator, Awaitable, Callable

from soba.runtimes.agents.codex.rpc import CodexAppServerClient, Json
from soba.runtimes.agents.socket_folder import socket_folder

CallChecker = Callable[[Json], Awaitable[Json]]
"""Takes the hook's input. Returns {} to continue, a `refusal`, or a call's `updatedInput`."""

_CLIENT_SCRIPT = (
    "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect(sys.argv[1]); "
    "s.sendall(sys.stdin.buffer.read()); s.shutdown(socket.SHUT_WR); "
    "reply = s.makefile(encoding='utf-8').read(); "
)
_PRINT_ANSWER = "reply[:1] == '{' and sys.exit(print(reply)); "
_EXIT = "sys.exit(0 if reply == 'allow' else reply[1:] or 'The run has ended.')"
# A hook that times out lets the call through, and this one may be waiting for a person.
_TIMEOUT_SECONDS = 365 * 24 * 3600


class CodexPreToolHook:
    """Codex's PreToolUse hook: a command that asks `check_call` about a call over a socket."""

    def __init__(self, socket: str, *, for_user_hooks: bool) -> None:
        self.check_call: CallChecker | None = None
        self._matchers = {"PreToolUse": "^(Bash|apply_patch)$"}
        script = _CLIENT_SCRIPT + _EXIT
        if for_user_hooks:
            self._matchers = dict.fromkeys(["PreToolUse", "PostToolUse", "PreCompact"], ".*")
            script = _CLIENT_SCRIPT + _PRINT_ANSWER + _EXIT
        python = os.path.realpath(sys.executable)
        # Only status 2 blocks the call, so every failure is turned into it.
        self._command = shlex.join([python, "-I", "-S", "-c", script, socket]) + " || exit 2"

    @property
    def flags(self) -> list[str]:
        """The command-line arguments that install the hook in Codex."""
        command = json.dumps(self._command, ensure_ascii=False)
        handler = f'{{type="command",timeout={_TIMEOUT_SECONDS},command={command}}}'
        flags = ["--enable", "hooks"]
        for event, matcher in self._matchers.items():
            flags += ["-c", f'hooks.{event}=[{{matcher="{matcher}",hooks=[{handler}]}}]']
        return flags

    async def trusted_state(self, codex: CodexAppServerClient) -> Json:
        """Return the `hooks.state` setting that lets this hook run, or {} if Codex rejects it."""
        listing = await codex.call("hooks/list", cwds=["/"])
        return {
            hook["key"]: {"trusted_hash": hook["currentHash"], "enabled": True}
            for folder in listing["data"]
            for hook in folder["hooks"]
            if hook.get("command") == self._command
        }

    async def handle_connection(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Read one call from the hook's command and write the verdict. No reply blocks the call."""
        # Python 3.11 logs a handler that ends by being cancelled.
        suppress_errors = contextlib.suppress(OSError, ValueError, asyncio.CancelledError)
        with contextlib.closing(writer), suppress_errors:
            if self.check_call:
                writer.write(_encode(await self.check_call(json.loads(await reader.read()))))


def _encode(verdict: Json) -> bytes:
    if refusal := verdict.get("refusal"):
        return f"!{refusal}".encode(errors="replace")
    if "updatedInput" not in verdict:
        return b"allow"
    # Codex takes new input only with "allow", which skips none of its requests for approval.
    fields = {"hookEventName": "PreToolUse", "permissionDecision": "allow", **verdict}
    return json.dumps({"hookSpecificOutput": fields}).encode()


@contextlib.asynccontextmanager
async def serve_pre_tool_hook(*, for_user_hooks: bool) -> AsyncIterator[CodexPreToolHook]:
    """Yield a hook, and listen on its private Unix socket until the block ends."""
    with socket_folder() as folder:
        socket = os.path.join(folder, "hook")
        hook = CodexPreToolHook(socket, for_user_hooks=for_user_hooks)
        with contextlib.closing(await asyncio.start_unix_server(hook.handle_connection, socket)):
            yield hook
