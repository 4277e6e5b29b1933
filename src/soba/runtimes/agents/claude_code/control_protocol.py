"""Starting Claude Code without the workspace's configuration, and exchanging messages with it."""

import contextlib
import itertools
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from soba.core.errors import ModelError
from soba.runtimes.agents.driver import AgentExecutable
from soba.runtimes.agents.process import AgentProcess, start_agent_process

DISPLAY_NAME = "Claude Code"

Json = dict[str, Any]

_FLAGS = (
    *("-p", "--verbose", "--input-format=stream-json", "--output-format=stream-json"),
    *("--permission-prompt-tool=stdio", "--permission-mode=manual"),
    # The user's settings can hold their sign-in. Safe mode leaves out their hooks and plugins.
    *("--setting-sources=user", "--safe-mode", "--strict-mcp-config"),
)


class ClaudeControlChannel:
    """Sends and receives the messages of Claude Code's stream-json control protocol."""

    def __init__(self, process: AgentProcess) -> None:
        self._process = process
        self._backlog: deque[Json] = deque()
        self._request_ids = itertools.count()

    async def receive(self) -> Json:
        """Return the next message, starting with those that arrived during a `call`."""
        return self._backlog.popleft() if self._backlog else await self._process.receive()

    def unread_messages(self) -> list[Json]:
        """Return the messages that `receive` never did, once Claude Code has been stopped."""
        return [*self._backlog, *self._process.unread_messages()]

    def send_user_message(self, content: Sequence[Json]) -> None:
        """Send content blocks as a message from the user.

        Without `client_composed`, `@/a/file` would be read unasked and `/command` would run.
        """
        message = {"role": "user", "content": content}
        self._process.send({"type": "user", "message": message, "client_composed": True})

    def send_request(self, subtype: str, **fields: object) -> str:
        """Send a control request without waiting for its response, and return its id."""
        request_id, request = f"soba_{next(self._request_ids)}", {"subtype": subtype, **fields}
        self._process.send(
            {"type": "control_request", "request_id": request_id, "request": request}
        )
        return request_id

    async def call(self, subtype: str, **fields: object) -> Json:
        """Send a control request and return its response, or {} if it is refused.

        Other messages that arrive meanwhile are kept for `receive`.
        """
        request_id = self.send_request(subtype, **fields)
        while (
            reply := match_response(request_id, message := await self._process.receive())
        ) is None:
            self._backlog.append(message)
        return reply.get("response") or {}

    def send_response(self, request_id: str, response: Json) -> None:
        """Answer one of Claude Code's control requests with success."""
        self._respond(subtype="success", request_id=request_id, response=response)

    def send_error(self, request_id: str, error: str) -> None:
        """Answer one of Claude Code's control requests with an error."""
        self._respond(subtype="error", request_id=request_id, error=error)

    def _respond(self, **response: object) -> None:
        self._process.send({"type": "control_response", "response": response})


def match_response(request_id: str, message: Json) -> Json | None:
    """Return the response in `message` if it answers that request, or else None."""
    match message:
        case {"type": "control_response", "response": {"request_id": found}} if found == request_id:
            return dict(message["response"])
    return None


@contextlib.asynccontextmanager
async def connect(
    program: AgentExecutable,
    folder: Path,
    flags: Sequence[str],
    settings: Json,
    variables: Mapping[str, str],
) -> AsyncIterator[ClaudeControlChannel]:
    """Run Claude Code in `folder` until the block ends, and yield the channel to it.

    A KeyError, TypeError or AttributeError in the block is taken for a message of an unexpected
    shape, and raised as ModelError.
    """
    # The variables go in the settings too, where they override those in the user's settings.
    settings_json = msgspec.json.encode(
        settings | {"disableAllHooks": True, "env": variables}
    ).decode()
    command = [program.path, *_FLAGS, f"--settings={settings_json}", *flags]
    async with start_agent_process(
        DISPLAY_NAME, command, {**program.environment, **variables}, folder
    ) as process:
        try:
            yield ClaudeControlChannel(process)
        except (KeyError, TypeError, AttributeError) as error:
            message = f"{DISPLAY_NAME} sent a message that Soba does not understand ({error!r})."
            raise ModelError("runtime", message) from error
