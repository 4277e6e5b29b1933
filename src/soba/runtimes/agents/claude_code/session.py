"""One run, in one Claude Code process."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from soba.core.errors import ModelError
from soba.engine.run import RunOutcome
from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.claude_code import app_tools, permissions
from soba.runtimes.agents.claude_code.control_protocol import (
    NAME,
    ControlChannel,
    Json,
    connected,
    reply_to,
)
from soba.runtimes.agents.claude_code.detection import key_source
from soba.runtimes.agents.claude_code.errors import failure
from soba.runtimes.agents.claude_code.event_translator import ClaudeEventTranslator
from soba.runtimes.agents.claude_code.shell_init import shell_init_script
from soba.runtimes.agents.claude_code.usage import ClaudeUsageTracker
from soba.runtimes.agents.driver import AgentProgram, AgentTask

_VARIABLES = {
    "ENABLE_TOOL_SEARCH": "false",  # or the app's tools would be hidden behind a search
    "CLAUDE_CODE_ENABLE_TASKS": "0",  # the to-do list, in place of the task tools
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",  # they would start turns after the run's end
    "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",
    "CLAUDE_BASH_MAINTAIN_PROJECT_WORKING_DIR": "1",  # where the rules take a command to start
}
_RETRIES = "CLAUDE_CODE_MAX_RETRIES"


async def run(program: AgentProgram, task: AgentTask, bridge: AgentBridge) -> RunOutcome:
    workspace = bridge.workspace
    program = program.without_path_entries(workspace.added)
    given = {
        "model": task.model,
        "effort": task.effort,
        "resume": bridge.thread and bridge.thread.id,
    }
    flags = [
        "--include-partial-messages",
        f"--tools={','.join(permissions.offered(bridge.permissions))}",
        *(f"--add-dir={folder}" for folder in workspace.added),
        *(f"--{name}={value}" for name, value in given.items() if value),
    ]
    with shell_init_script(bridge.command_environment) as script:
        variables = _VARIABLES | {
            "CLAUDE_ENV_FILE": script,
            "BASH_DEFAULT_TIMEOUT_MS": str(task.command_ms),
            "BASH_MAX_TIMEOUT_MS": str(task.most_command_ms),
            "PATH": program.environment["PATH"],  # over one in the owner's settings
            _RETRIES: program.environment.get(_RETRIES, "4"),
        }
        async with connected(
            program, workspace.root, flags, permissions.SETTINGS, variables
        ) as channel:
            return await ClaudeSession(channel, task, bridge).run()


class ClaudeSession:
    def __init__(self, channel: ControlChannel, task: AgentTask, bridge: AgentBridge) -> None:
        self._channel = channel
        self._task = task
        self._bridge = bridge
        self._metered = task.offer.cost_class != "subscription"
        self._narrator = ClaudeEventTranslator(bridge)
        self._ledger = ClaudeUsageTracker(bridge, channel, metered=self._metered)
        self._answering: dict[str, asyncio.Task[Json]] = {}
        self._thread = ""
        self._key_source: str | None = None
        self._limit: Json = {}
        self._bound: RunOutcome | None = None

    async def run(self) -> RunOutcome:
        hello = self._channel.request(
            "initialize",
            appendSystemPrompt=self._bridge.instructions,
            sdkMcpServers=["app"] if self._bridge.tools() else [],
            hooks={"PostToolBatch": [{"hookCallbackIds": ["turn"]}]},
        )
        try:
            while True:
                message = await self._channel.receive()
                if reply := reply_to(hello, message):
                    await self._begin(reply)
                elif message.get("type") != "result":
                    await self._take(message)
                elif ending := self._conclude(message):
                    return ending
        finally:
            for answering in self._answering.values():
                answering.cancel()
            await asyncio.gather(*self._answering.values(), return_exceptions=True)

    async def _begin(self, reply: Json) -> None:
        if reply.get("subtype") != "success":
            raise ModelError("runtime", f"{NAME} refused to start: {reply.get('error')}")
        self._key_source = key_source(reply["response"])
        if not self._metered and self._key_source:
            message = f"{NAME} would now use an API key, not its subscription. Start Soba again."
            raise ModelError("auth", message)
        await self._ledger.open()
        sources = [
            {"type": "base64", "media_type": image.media_type, "data": image.base64}
            for image in self._task.images
        ]
        images = [{"type": "image", "source": source} for source in sources]
        self._channel.say([*images, {"type": "text", "text": self._task.prompt}])

    async def _take(self, message: Json) -> None:
        await self._narrator.tell(message)
        match message:
            case {"type": "control_request", "request_id": str(key)}:
                self._serve(key, message.get("request") or {})
            case {"type": "control_cancel_request", "request_id": key} if key in self._answering:
                self._answering[key].cancel()
            case {"type": "rate_limit_event", "rate_limit_info": dict(limit)}:
                self._limit = limit
            case {"type": "stream_event", "event": dict(event), "session_id": str(thread)}:
                if not self._thread:  # the model has answered, so the prompt is stored
                    self._keep(thread)
                await self._ledger.count(event)

    def _serve(self, key: str, request: Json) -> None:
        match request:
            case {"subtype": "can_use_tool"}:
                self._answer_later(key, permissions.permit(self._bridge, request))
            case {"subtype": "mcp_message", "message": dict(message)}:
                self._answer_later(key, app_tools.serve(self._bridge, message))
            case {"subtype": "hook_callback", "callback_id": "turn"}:
                # Its next request waits for this answer, so a bound is kept exactly.
                self._bound = self._bridge.turn_ended()
                if not self._bound:
                    self._steer()
                self._channel.answer(key, {"continue": not self._bound})
            case _:
                self._channel.refuse(key, "Soba does not know this request.")

    def _answer_later(self, key: str, work: Coroutine[Any, Any, Json]) -> None:
        """Events go on arriving while a person thinks or an app's tool works."""

        def send(done: asyncio.Task[Json]) -> None:
            del self._answering[key]
            if done.cancelled():
                return
            if error := done.exception():
                self._channel.refuse(key, f"Soba failed: {error!r}")
            else:
                self._channel.answer(key, done.result())

        self._answering[key] = asyncio.create_task(work)
        self._answering[key].add_done_callback(send)

    def _conclude(self, result: Json) -> RunOutcome | None:
        """None if there is another turn to come."""
        failed = bool(result.get("is_error"))
        self._narrator.flush(final=not failed)
        self._ledger.close(result)
        if failed and not self._bound:
            raise failure(result, self._narrator.error, self._limit, self._key_source)
        self._keep(result["session_id"])
        if self._bound:
            return self._bound
        if result.get("queued_turn_count") or (not self._bridge.turn_ended() and self._steer()):
            return None
        return RunOutcome("completed")

    def _steer(self) -> bool:
        if said := self._bridge.steering():
            self._channel.say([{"type": "text", "text": "\n\n".join(said)}])
        return bool(said)

    def _keep(self, thread: str) -> None:
        self._thread = thread
        self._bridge.keep_thread(thread, totals={"cost": self._ledger.total})
