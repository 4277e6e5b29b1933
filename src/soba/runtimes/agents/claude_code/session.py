"""Running one task in a Claude Code process."""

import asyncio
import zlib
from collections.abc import Coroutine
from typing import Any

from soba.core.errors import ModelError
from soba.engine.run import RunOutcome, stopped
from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.claude_code import (
    hook_callbacks,
    mcp_server,
    permissions,
    structured_output,
)
from soba.runtimes.agents.claude_code.control_protocol import (
    DISPLAY_NAME,
    ClaudeControlChannel,
    Json,
    connect,
    match_response,
)
from soba.runtimes.agents.claude_code.default_model import return_to_default_model
from soba.runtimes.agents.claude_code.detection import api_key_source
from soba.runtimes.agents.claude_code.error_mapping import to_model_error
from soba.runtimes.agents.claude_code.event_translator import ClaudeEventTranslator
from soba.runtimes.agents.claude_code.native_tools import enabled_tools
from soba.runtimes.agents.claude_code.private_files import PrivateFileRules
from soba.runtimes.agents.claude_code.shell_init import shell_init_script
from soba.runtimes.agents.claude_code.usage_tracker import ClaudeUsageTracker
from soba.runtimes.agents.driver import AgentDriverInput, AgentExecutable

_FIXED_VARIABLES = {
    "ENABLE_TOOL_SEARCH": "false",  # or the app's tools would be hidden behind a search
    "CLAUDE_CODE_ENABLE_TASKS": "0",  # the to-do list, in place of the task tools
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",  # they would start turns after the run ends
    "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",
    "MCP_TOOL_TIMEOUT": "1728000000",  # Soba's tools keep their own, and may wait for a person
    "CLAUDE_CODE_SDK_MCP_TOOL_IDLE_TIMEOUT": "0",
    "CLAUDE_BASH_MAINTAIN_PROJECT_WORKING_DIR": "1",  # the rules assume commands start there
}
_MAX_RETRIES_VARIABLE = "CLAUDE_CODE_MAX_RETRIES"
_MAX_OUTPUT_VARIABLE = "CLAUDE_CODE_MAX_OUTPUT_TOKENS"


async def run(program: AgentExecutable, task: AgentDriverInput, bridge: AgentBridge) -> RunOutcome:
    """Start Claude Code, resuming the bridge's thread if it has one, and do the task."""
    workspace = bridge.workspace
    program = program.without_path_entries(workspace.added)
    options = {
        "model": task.model,
        "effort": task.effort,
        "resume": bridge.thread and bridge.thread.id,
        "json-schema": structured_output.schema_argument(bridge),
        "max-budget-usd": bridge.meter and bridge.meter.max_cost,
    }
    flags = [
        "--include-partial-messages",
        f"--tools={','.join(enabled_tools(bridge.permissions, bridge.tool_selection))}",
        *(f"--add-dir={folder}" for folder in workspace.added),
        *(f"--{name}={value}" for name, value in options.items() if value),
    ]
    private = await asyncio.to_thread(PrivateFileRules, workspace)
    with shell_init_script(bridge.command_environment) as script:
        variables = _FIXED_VARIABLES | {
            "CLAUDE_ENV_FILE": script,
            "BASH_DEFAULT_TIMEOUT_MS": str(task.command_timeout_ms),
            "BASH_MAX_TIMEOUT_MS": str(task.max_command_timeout_ms),
            "PATH": program.environment["PATH"],  # overrides one in the user's settings
            _MAX_RETRIES_VARIABLE: program.environment.get(_MAX_RETRIES_VARIABLE, "4"),
        }
        if bridge.meter and (limit := bridge.meter.max_output):
            own = program.environment.get(_MAX_OUTPUT_VARIABLE, "")
            variables[_MAX_OUTPUT_VARIABLE] = str(
                min(limit, int(own)) if own.isdecimal() else limit
            )
        session = None
        try:
            async with connect(
                program, workspace.root, flags, permissions.permission_settings(private), variables
            ) as channel:
                session = ClaudeSession(channel, program, task, bridge, private)
                return await session.run()
        finally:
            if session:
                session.keep_interrupted_output()


class ClaudeSession:
    """Drives one Claude Code process: sends the prompt, and handles messages until it is done."""

    def __init__(
        self,
        channel: ClaudeControlChannel,
        program: AgentExecutable,
        task: AgentDriverInput,
        bridge: AgentBridge,
        private: PrivateFileRules,
    ) -> None:
        self._channel = channel
        self._program = program
        self._task = task
        self._bridge = bridge
        self._private = private
        self._metered = task.offer.cost_class != "subscription"
        self._translator = ClaudeEventTranslator(bridge)
        self._usage = ClaudeUsageTracker(bridge, channel, metered=self._metered)
        self._request_tasks: dict[str, asyncio.Task[Json]] = {}
        self._thread_id = ""
        self._key_source: str | None = None
        self._rate_limit: Json = {}
        self._limit_outcome: RunOutcome | None = None
        # Claude Code records a thread's first system prompt and repeats it, which keeps the cache.
        # The thread keeps that prompt's checksum for good, as the record is never replaced.
        current = {"instructions": zlib.crc32(bridge.instructions.encode(errors="replace"))}
        if bridge.system:
            current["system"] = zlib.crc32(bridge.system.encode())
        self._checksums = bridge.thread.checksums if bridge.thread else current
        self._is_record_current = self._checksums == current

    async def run(self) -> RunOutcome:
        """Initialize Claude Code and follow the task to its outcome. Raises ModelError."""
        replaced = {"systemPrompt": [self._bridge.system]} if self._bridge.system else {}
        initialize_id = self._channel.send_request(
            "initialize",
            **replaced,
            appendSystemPrompt=self._bridge.instructions,
            # Earlier versions ignore this field, but would refuse the flag of the same name.
            systemPromptSnapshot=self._is_record_current,
            sdkMcpServers=["app"] if self._bridge.tools() else [],
            hooks=hook_callbacks.callbacks(self._bridge)
            | structured_output.callbacks(self._bridge),
        )
        try:
            while True:
                message = await self._channel.receive()
                if reply := match_response(initialize_id, message):
                    await self._send_prompt(reply)
                elif message.get("type") != "result":
                    await self._handle_message(message)
                elif outcome := await self._handle_result(message):
                    return outcome
        finally:
            for task in self._request_tasks.values():
                task.cancel()
            await asyncio.gather(*self._request_tasks.values(), return_exceptions=True)

    def keep_interrupted_output(self) -> None:
        """Keep the output of unfinished commands, which Claude Code reports only as it exits."""
        for message in self._channel.unread_messages():
            match message:
                case {"type": "user", "message": {"content": list(blocks)}}:
                    for block in blocks:
                        self._translator.keep_interrupted_output(block)

    async def _send_prompt(self, reply: Json) -> None:
        """Check the reply to `initialize`, including who would pay, and then send the prompt."""
        if reply.get("subtype") != "success":
            raise ModelError("runtime", f"{DISPLAY_NAME} refused to start: {reply.get('error')}")
        self._key_source = api_key_source(reply["response"])
        if not self._metered and self._key_source:
            message = (
                f"{DISPLAY_NAME} would now use an API key, not its subscription. Start Soba again."
            )
            raise ModelError("auth", message)
        if self._bridge.thread and not self._task.model:
            await return_to_default_model(
                self._channel, self._program.environment, reply["response"]
            )
        await self._usage.load_thread_cost()
        # It would refuse to edit a file that a Stop hook has changed since its last process.
        for path, modified in self._bridge.rewritten_files().items():
            await self._channel.call("seed_read_state", path=path, mtime=modified)
        sources = [
            {"type": "base64", "media_type": image.media_type, "data": image.base64}
            for image in self._task.images
        ]
        images = [{"type": "image", "source": source} for source in sources]
        await self._bridge.before_step()
        self._channel.send_user_message([*images, {"type": "text", "text": self._task.prompt}])

    async def _handle_message(self, message: Json) -> None:
        await self._translator.translate(message)
        match message:
            case {"type": "control_request", "request_id": str(request_id)}:
                self._handle_request(request_id, message.get("request") or {})
            case {"type": "control_cancel_request", "request_id": request_id} if (
                request_id in self._request_tasks
            ):
                self._request_tasks[request_id].cancel()
            case {"type": "rate_limit_event", "rate_limit_info": dict(rate_limit)}:
                self._rate_limit = rate_limit
            case {"type": "stream_event", "event": dict(event), "session_id": str(thread_id)}:
                if not self._thread_id:  # the model has answered, so the prompt is stored
                    self._keep_thread(thread_id)
                await self._usage.record_stream_event(event)

    def _handle_request(self, request_id: str, request: Json) -> None:
        match request:
            case {"subtype": "can_use_tool"}:
                self._respond_in_background(
                    request_id,
                    permissions.handle_permission_request(self._bridge, self._private, request),
                )
            case {"subtype": "mcp_message", "message": dict(message)}:
                self._respond_in_background(
                    request_id, mcp_server.handle_mcp_message(self._bridge, message)
                )
            case {"subtype": "hook_callback", "callback_id": hook_callbacks.TURN_CALLBACK}:
                self._respond_in_background(request_id, self._end_turn())
            case {"subtype": "hook_callback", "callback_id": hook_callbacks.COMPACTED_CALLBACK}:
                self._respond_in_background(
                    request_id, hook_callbacks.handle_compacted(self._bridge)
                )
            case {"subtype": "hook_callback", "callback_id": hook_callbacks.USER_HOOK_CALLBACK}:
                self._respond_in_background(
                    request_id, hook_callbacks.handle_hook_callback(self._bridge, request)
                )
            case {"subtype": "hook_callback", "callback_id": structured_output.STOP_CALLBACK}:
                self._channel.send_response(request_id, {"continue": False})
            case _:
                self._channel.send_error(request_id, "Soba does not know this request.")

    async def _end_turn(self) -> Json:
        if self._translator.output:  # valid or not, it is the answer, and the runner judges it
            return {"continue": False}
        # The next model request waits for this answer, so a run's limits hold exactly.
        self._limit_outcome = self._bridge.turn_ended() or await self._bridge.before_request()
        if self._limit_outcome:
            return {"continue": False}
        answer = hook_callbacks.notes_answer(self._bridge, "PostToolBatch")
        await self._send_steering(turn_follows=True)
        return {"continue": True} | answer

    def _respond_in_background(self, request_id: str, response: Coroutine[Any, Any, Json]) -> None:
        """Answer a request from a task, so events keep arriving while a person or a tool works."""

        def send(done: asyncio.Task[Json]) -> None:
            del self._request_tasks[request_id]
            if done.cancelled():
                return
            if error := done.exception():
                self._channel.send_error(request_id, f"Soba failed: {error!r}")
            else:
                self._channel.send_response(request_id, done.result())

        self._request_tasks[request_id] = asyncio.create_task(response)
        self._request_tasks[request_id].add_done_callback(send)

    async def _handle_result(self, result: Json) -> RunOutcome | None:
        """Return the run's outcome for a `result` message, or None if another turn follows."""
        failed = bool(result.get("is_error"))
        self._translator.flush_message(final=not failed)
        self._usage.record_result(result)
        if result.get("subtype") == "error_max_budget_usd":
            self._limit_outcome = self._limit_outcome or self._bridge.turn_ended()
        is_cut_off = failed and self._translator.error_kind == "max_output_tokens"
        if is_cut_off and (error := self._bridge.meter and self._bridge.meter.cut_off_error):
            self._limit_outcome = stopped("limit", error.code, str(error))
        if failed and not self._limit_outcome:
            raise to_model_error(
                result, self._translator.error_kind, self._rate_limit, self._key_source
            )
        self._keep_thread(result["session_id"])
        if self._limit_outcome:
            return self._limit_outcome
        if result.get("queued_turn_count") or (
            not self._bridge.turn_ended() and await self._send_steering(turn_follows=False)
        ):
            return await self._bridge.before_request()
        return RunOutcome("completed")

    async def _send_steering(self, *, turn_follows: bool) -> bool:
        """Send what the user has sent meanwhile, and return whether there was anything."""
        if texts := await self._bridge.steering(turn_follows=turn_follows):
            self._channel.send_user_message([{"type": "text", "text": "\n\n".join(texts)}])
        return bool(texts)

    def _keep_thread(self, thread_id: str) -> None:
        self._thread_id = thread_id
        self._bridge.keep_thread(
            thread_id, totals={"cost": self._usage.thread_cost}, checksums=self._checksums
        )
