"""Starting Claude Code with nothing of the workspace's loaded, and the envelope of its protocol."""

import contextlib
import itertools
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from soba.core.errors import ModelError
from soba.runtimes.agents.driver import AgentProgram
from soba.runtimes.agents.process import AgentProcess, start_agent_process

NAME = "Claude Code"

Json = dict[str, Any]

_FLAGS = (
    *("-p", "--verbose", "--input-format=stream-json", "--output-format=stream-json"),
    *("--permission-prompt-tool=stdio", "--permission-mode=manual"),
    # The owner's settings can hold their sign-in. Safe mode leaves out their hooks and plugins.
    *("--setting-sources=user", "--safe-mode", "--strict-mcp-config"),
)


class ControlChannel:
    def __init__(self, child: AgentProcess) -> None:
        self._child = child
        self._backlog: deque[Json] = deque()
        self._ids = itertools.count()

    async def receive(self) -> Json:
        return self._backlog.popleft() if self._backlog else await self._child.receive()

    def say(self, content: Sequence[Json]) -> None:
        """Without `client_composed`, `@/a/file` would be read unasked and `/command` would run."""
        message = {"role": "user", "content": content}
        self._child.send({"type": "user", "message": message, "client_composed": True})

    def request(self, subtype: str, **fields: object) -> str:
        key, request = f"soba_{next(self._ids)}", {"subtype": subtype, **fields}
        self._child.send({"type": "control_request", "request_id": key, "request": request})
        return key

    async def call(self, subtype: str) -> Json:
        """The reply, or {} for a refusal. What comes meanwhile is kept for `receive`."""
        key = self.request(subtype)
        while (reply := reply_to(key, message := await self._child.receive())) is None:
            self._backlog.append(message)
        return reply.get("response") or {}

    def answer(self, key: str, response: Json) -> None:
        self._respond(subtype="success", request_id=key, response=response)

    def refuse(self, key: str, error: str) -> None:
        self._respond(subtype="error", request_id=key, error=error)

    def _respond(self, **response: object) -> None:
        self._child.send({"type": "control_response", "response": response})


def reply_to(key: str, message: Json) -> Json | None:
    match message:
        case {"type": "control_response", "response": {"request_id": found}} if found == key:
            return dict(message["response"])
    return None


@contextlib.asynccontextmanager
async def connected(
    program: AgentProgram,
    folder: Path,
    flags: Sequence[str],
    settings: Json,
    variables: Mapping[str, str],
) -> AsyncIterator[ControlChannel]:
    # The variables go in the settings too, where they outrank those of the owner's own.
    given = msgspec.json.encode(settings | {"disableAllHooks": True, "env": variables}).decode()
    command = [program.path, *_FLAGS, f"--settings={given}", *flags]
    async with start_agent_process(
        NAME, command, {**program.environment, **variables}, folder
    ) as child:
        try:
            yield ControlChannel(child)
        except (KeyError, TypeError, AttributeError) as error:
            message = f"{NAME} sent a message that Soba does not understand ({error!r})."
            raise ModelError("runtime", message) from error
