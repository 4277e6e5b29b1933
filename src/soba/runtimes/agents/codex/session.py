"""Running one task in a Codex process: opening a thread, and following its turns to the end."""

import asyncio
import contextlib
import zlib
from pathlib import Path
from typing import Any

import msgspec

from soba.core import events
from soba.core.errors import ModelError
from soba.core.offers import METERED
from soba.core.results import Usage
from soba.engine.run import RunOutcome
from soba.runtimes.agents.agent_bridge import AgentBridge
from soba.runtimes.agents.codex.approvals import HOOK_METHOD, CodexApprovalHandler
from soba.runtimes.agents.codex.detection import model_pricing, require_subscription
from soba.runtimes.agents.codex.error_mapping import error_message, to_model_error
from soba.runtimes.agents.codex.event_translator import CodexEventTranslator
from soba.runtimes.agents.codex.hook_coverage import unseen_tool_settings
from soba.runtimes.agents.codex.pre_tool_hook import CodexPreToolHook, serve_pre_tool_hook
from soba.runtimes.agents.codex.private_files import git_skipping_private_files
from soba.runtimes.agents.codex.rpc import CodexAppServerClient, CodexRpcError, Json, connect
from soba.runtimes.agents.codex.sandbox_filesystem import temporary_mount_points
from soba.runtimes.agents.codex.steering import CodexSteering
from soba.runtimes.agents.codex.thread_settings import thread_settings
from soba.runtimes.agents.codex.tool_names import essential_tools, to_codex_name
from soba.runtimes.agents.codex.tool_selection import (
    selection_note,
    selection_settings,
)
from soba.runtimes.agents.driver import AgentDriverInput, AgentExecutable

_STEERING_POLL_SECONDS = 0.1
_STOP_TIMEOUT_SECONDS = 3
_USAGE_FIELDS = (
    "inputTokens",
    "outputTokens",
    "cachedInputTokens",
    "cacheWriteInputTokens",
    "reasoningOutputTokens",
)


async def run(program: AgentExecutable, task: AgentDriverInput, bridge: AgentBridge) -> RunOutcome:
    """Start Codex, resuming the bridge's thread if it has one, and do the task."""
    program = program.without_path_entries(bridge.workspace.added)
    specs = (tool.spec for tool in bridge.tools())
    tools = [
        {
            "type": "function",
            "name": to_codex_name(spec.name),
            "description": spec.description,
            "inputSchema": spec.parameters,
        }
        for spec in specs
    ]
    # A resumed thread keeps the tools and the instructions that it was started with.
    checksums = {
        "tools": _checksum(essential_tools(tools)),
        "instructions": _checksum(_instructions(bridge)),
    }
    if bridge.system:
        checksums["system"] = _checksum(bridge.system)
    prompt = [_text_input(task.prompt), *({"type": "image", "url": i.url} for i in task.images)]
    # Older session logs keep the checksums among the totals.
    earlier = (bridge.thread.checksums or bridge.thread.totals) if bridge.thread else checksums
    if earlier.get("tools") != checksums["tools"]:
        raise ModelError("no_thread", "The app's tools have changed.")
    if "system" in earlier and not bridge.system:
        raise ModelError("no_thread", "A thread cannot return to Codex's own prompt.")
    if earlier.get("instructions") != checksums["instructions"]:
        instructions = _instructions(bridge) or "None."
        prompt.insert(
            0,
            _text_input(f"The standing instructions have changed. They are now:\n\n{instructions}"),
        )

    with (
        temporary_mount_points(bridge.permissions),
        git_skipping_private_files(bridge) as environment,
    ):
        async with (
            serve_pre_tool_hook(for_user_hooks=bool(bridge.hooks)) as hook,
            connect(program, *hook.flags) as codex,
        ):
            session = CodexSession(codex, bridge, metered=task.offer.cost_class in METERED)
            hook.check_call = session.check_call
            opened = await _open_thread(codex, program, task, bridge, hook, tools, environment)
            session.thread_id, session.model = opened["thread"]["id"], opened["model"]
            bridge.answered_by(session.model)
            try:
                await session.start_turn(prompt, effort=task.effort)
                return await session.run_until_done(checksums)
            finally:
                await session.stop()


def _instructions(bridge: AgentBridge) -> str:
    return "\n\n".join(filter(None, [bridge.instructions, selection_note(bridge.tool_selection)]))


async def _open_thread(
    codex: CodexAppServerClient,
    program: AgentExecutable,
    task: AgentDriverInput,
    bridge: AgentBridge,
    hook: CodexPreToolHook,
    tools: list[Json],
    environment: dict[str, str],
) -> Json:
    """Start or resume a thread under the current permissions, and return Codex's reply."""
    codex_config, hook_state = (
        (await codex.call("config/read"))["config"],
        await hook.trusted_state(codex),
    )
    if task.offer.cost_class not in METERED:
        await require_subscription(codex, codex_config)
    settings = thread_settings(
        bridge.permissions, environment, codex_config, Path(program.path).resolve()
    )
    settings["config"] |= {"hooks.state": hook_state, **unseen_tool_settings(bridge)}
    settings["config"] |= selection_settings(bridge.tool_selection)
    if bridge.system:
        settings["baseInstructions"] = bridge.system
    settings["developerInstructions"] = "\n\n".join(
        filter(None, [codex_config.get("developer_instructions"), _instructions(bridge)])
    )
    if not hook_state and "edit" not in bridge.tool_selection:
        message = "Codex does not take Soba's hook, so `builtin_tools` cannot limit its patches."
        raise ModelError("runtime", f"{message} Update Codex, or use another runtime.")
    if not hook_state and bridge.hooks and bridge.hooks.has("PreToolUse"):
        message = "Codex does not take Soba's hook, so your PreToolUse hooks would miss its calls."
        raise ModelError("runtime", f"{message} Update Codex, or use another runtime.")
    if not hook_state:
        message = (
            "Codex does not take Soba's hook, so denyCommands and the question before git "
            "discards work apply only to the commands that Codex itself asks about."
        )
        bridge.emit(events.Notice(code="permissions", message=message, level="warning"))
    if bridge.thread:
        # With no model named, the thread would keep that of the previous run.
        model = task.model or next((model.id for model in task.offer.models), None)
        try:
            return await codex.call(
                "thread/resume",
                threadId=bridge.thread.id,
                excludeTurns=True,
                model=model,
                **settings,
            )
        except CodexRpcError as error:  # it is gone, or another process holds it
            raise ModelError("no_thread", str(error)) from error
    return await codex.call(
        "thread/start", model=task.model, dynamicTools=tools, experimentalRawEvents=True, **settings
    )


class CodexSession:
    """Drives one open Codex thread: starts turns, and handles messages until the task is done."""

    def __init__(self, codex: CodexAppServerClient, bridge: AgentBridge, *, metered: bool) -> None:
        self.thread_id = self.model = ""
        self._codex = codex
        self._bridge = bridge
        self._metered = metered
        self._translator = CodexEventTranslator(bridge)
        self._approvals = CodexApprovalHandler(bridge, self._translator, self._steer)
        self._steering = CodexSteering(bridge, self._steer)
        self._turn_id: str | None = None
        self._thread_usage: Usage | None = None
        self._request_tasks: dict[object, asyncio.Future[Any]] = {}

    async def start_turn(self, prompt: list[Json], effort: str | None = None) -> None:
        """Send a prompt as a new turn, without waiting for the turn to end."""
        await self._bridge.before_step()
        native = self._bridge.output_schema  # Codex always asks for strict mode
        output = {"outputSchema": native.strict} if native and native.strict else {}
        reply = await self._codex.call(
            "turn/start", threadId=self.thread_id, input=prompt, effort=effort, **output
        )
        self._turn_id = reply["turn"]["id"]

    async def run_until_done(self, checksums: dict[str, int]) -> RunOutcome:
        """Handle Codex's messages and pass on steering until the run has an outcome.

        Steering that misses a turn starts another. `checksums` are saved with the thread.
        """
        while True:
            await self._steering.send(turn_follows=bool(self._translator.open_calls))
            try:
                async with asyncio.timeout(_STEERING_POLL_SECONDS):
                    message = await self._codex.inbox.get()
            except TimeoutError:
                continue
            if isinstance(message, BaseException):
                raise message
            method, params = message["method"], message.get("params") or {}
            if "id" in message:
                await self._steering.on_request(params)
                self._handle_request(message["id"], method, params)
            elif params.get("threadId") != self.thread_id:
                continue
            elif method == "turn/completed":
                await self._turn_completed(params["turn"])
                if not (unsent := await self._steering.take_unsent()):
                    return RunOutcome("completed")
                await self.start_turn([*map(_text_input, unsent)])
            elif method == "item/completed" and params["item"]["type"] == "userMessage":
                self._bridge.keep_thread(self.thread_id, checksums=checksums)
                self._steering.note_read(params["item"])
            elif outcome := await self._handle_notification(method, params):
                return outcome

    async def check_call(self, call: Json) -> Json:
        """Return the verdict on a call that the hook reports.

        The call goes through the inbox, so it is checked after all of Codex's earlier messages.
        """
        verdict: asyncio.Future[Json] = asyncio.get_running_loop().create_future()
        self._request_tasks[object()] = verdict  # so that `stop` cancels it, if it is never reached
        self._codex.inbox.put_nowait({"id": verdict, "method": HOOK_METHOD, "params": call})
        return await verdict

    async def stop(self) -> None:
        """Interrupt the turn, end its commands, and report any remaining message and usage.

        An interrupt alone leaves commands running, and only those in a sandbox end with Codex.
        """
        for task in self._request_tasks.values():
            task.cancel()
        await asyncio.gather(*self._request_tasks.values(), return_exceptions=True)
        with contextlib.suppress(TimeoutError, ModelError):
            async with asyncio.timeout(_STOP_TIMEOUT_SECONDS):
                if self._turn_id:
                    with contextlib.suppress(CodexRpcError):  # it has just ended
                        await self._codex.call(
                            "turn/interrupt", threadId=self.thread_id, turnId=self._turn_id
                        )
                await self._codex.call("thread/backgroundTerminals/clean", threadId=self.thread_id)
        self._translator.flush_message(last=False)
        while not self._codex.inbox.empty():  # an interrupted request was still paid for
            match self._codex.inbox.get_nowait():
                case {"method": "thread/tokenUsage/updated", "params": params}:
                    self._record_usage(params)

    async def _turn_completed(self, turn: Json) -> None:
        self._turn_id = None
        await self._translator.finish_unreported()
        if turn["status"] != "completed":
            raise to_model_error(
                turn.get("error") or {"message": f"The turn was {turn['status']}."}
            )
        self._translator.flush_message(last=True)

    async def _handle_notification(self, method: str, params: Json) -> RunOutcome | None:
        """Report one notification. Returns an outcome if the run has reached a limit."""
        emit = self._bridge.emit
        match method:
            case "item/agentMessage/delta":
                emit(events.TextDelta(text=params["delta"]))
            case "item/reasoning/summaryTextDelta" | "item/reasoning/textDelta":
                emit(events.ReasoningDelta(text=params["delta"]))
            case "item/commandExecution/outputDelta":
                self._translator.command_output(params["itemId"], params["delta"])
            case "item/started":
                if params["item"]["type"] != "userMessage":
                    self._steering.note_model_activity()
                self._translator.item_started(params["item"])
            case "item/completed":
                await self._translator.item_completed(params["item"])
            case "rawResponseItem/completed":
                await self._translator.raw_item_completed(params["item"])
            case "turn/plan/updated":
                self._translator.plan_updated(params["plan"])
            case "serverRequest/resolved" if task := self._request_tasks.get(params["requestId"]):
                task.cancel()
            case "error" if params.get("willRetry"):
                self._translator.flush_message(last=False)
                message = error_message(params["error"])
                emit(events.RetryNotice(message=message))
            case "thread/tokenUsage/updated":  # it comes once a request's calls are done
                self._steering.note_model_activity()
                await self._translator.finish_unreported()
                answered = self._translator.flush_message(last=True)
                is_new_turn = self._record_usage(params) and not answered
                if is_new_turn and (
                    outcome := self._bridge.turn_ended() or await self._bridge.before_request()
                ):
                    return outcome
                await self._steering.on_calls_done()
        return None

    def _record_usage(self, params: Json) -> bool:
        """Report a request's usage, and return whether it was new.

        Codex repeats the last report on a resume and on an error.
        """
        total, last = (
            Usage(*(params["tokenUsage"][part].get(name, 0) for name in _USAGE_FIELDS))
            for part in ("total", "last")
        )
        before, self._thread_usage = self._thread_usage, total
        if params.get("turnId") != self._turn_id or total == before or last == Usage():
            return False
        price = model_pricing(self.model)
        cost = (price.cost(last) if price else None) if self._metered else 0.0
        self._bridge.usage(last, cost)
        self._bridge.context_tokens = last.input_tokens + last.output_tokens
        return True

    def _handle_request(self, request_id: object, method: str, params: Json) -> None:
        """Answer a request from its own task, as it may wait for a person while Codex continues."""
        if not (handler := self._approvals.handlers.get(method)):
            error = {"code": -32601, "message": f"Soba does not serve {method}."}
            self._codex.send({"id": request_id, "error": error})
            return

        async def answer() -> None:
            try:
                result = await handler(params)
                if isinstance(request_id, asyncio.Future):
                    request_id.set_result(result)
                else:
                    self._codex.send({"id": request_id, "result": result})
            except Exception as error:
                self._codex.inbox.put_nowait(error)

        self._request_tasks[request_id] = asyncio.create_task(answer())

    async def _steer(self, text: str) -> bool:
        """Add the user's text to the running turn. Returns False if the turn ended first."""
        try:
            await self._codex.call(
                "turn/steer",
                threadId=self.thread_id,
                expectedTurnId=self._turn_id,
                input=[_text_input(text)],
            )
        except CodexRpcError:
            return False
        return True


def _text_input(text: str) -> Json:
    return {"type": "text", "text": text}


def _checksum(value: object) -> int:
    return zlib.crc32(msgspec.json.encode(value))
