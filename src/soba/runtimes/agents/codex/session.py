"""One run: a thread is opened, and its turn is followed to the end."""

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
from soba.runtimes.agents.codex.approvals import HOOK, ApprovalHandler
from soba.runtimes.agents.codex.detection import price_of, require_subscription
from soba.runtimes.agents.codex.errors import described, failure
from soba.runtimes.agents.codex.event_translator import CodexEventTranslator, alias
from soba.runtimes.agents.codex.pre_tool_hook import PreToolHook, listening
from soba.runtimes.agents.codex.rpc import CodexConnection, CodexRpcError, Json, connected
from soba.runtimes.agents.codex.settings import thread_settings, tidied
from soba.runtimes.agents.driver import AgentProgram, AgentTask

_STEERING_SECONDS = 0.1
_STOP_SECONDS = 3
_COUNTS = (
    "inputTokens",
    "outputTokens",
    "cachedInputTokens",
    "cacheWriteInputTokens",
    "reasoningOutputTokens",
)


async def run(program: AgentProgram, task: AgentTask, bridge: AgentBridge) -> RunOutcome:
    program = program.without_path_entries(bridge.workspace.added)
    specs = (tool.spec for tool in bridge.tools())
    tools = [
        {
            "type": "function",
            "name": alias(spec.name),
            "description": spec.description,
            "inputSchema": spec.parameters,
        }
        for spec in specs
    ]
    # A resumed thread keeps the tools and the instructions that it was started with.
    checksums = {"tools": _checksum(tools), "instructions": _checksum(bridge.instructions)}
    prompt = [_text(task.prompt), *({"type": "image", "url": i.url} for i in task.images)]
    # Older logs have them among the totals.
    earlier = (bridge.thread.checksums or bridge.thread.totals) if bridge.thread else checksums
    if earlier.get("tools") != checksums["tools"]:
        raise ModelError("no_thread", "The app's tools have changed.")
    if earlier.get("instructions") != checksums["instructions"]:
        now = bridge.instructions or "None."
        prompt.insert(0, _text(f"The standing instructions have changed. They are now:\n\n{now}"))

    with tidied(bridge.permissions):
        async with listening() as hook, connected(program, *hook.flags) as codex:
            work = CodexSession(codex, bridge, metered=task.offer.cost_class in METERED)
            hook.judge = work.judge
            opened = await _open_thread(codex, program, task, bridge, hook, tools)
            work.thread, work.model = opened["thread"]["id"], opened["model"]
            try:
                await work.start(prompt, effort=task.effort)
                return await work.follow(checksums)
            finally:
                await work.stop()


async def _open_thread(
    codex: CodexConnection,
    program: AgentProgram,
    task: AgentTask,
    bridge: AgentBridge,
    hook: PreToolHook,
    tools: list[Json],
) -> Json:
    owners, trust = (await codex.call("config/read"))["config"], await hook.trust(codex)
    if task.offer.cost_class not in METERED:
        await require_subscription(codex, owners)
    settings = thread_settings(
        bridge.permissions, bridge.command_environment, owners, Path(program.path).resolve()
    )
    settings["config"]["hooks.state"] = trust
    settings["developerInstructions"] = "\n\n".join(
        filter(None, [owners.get("developer_instructions"), bridge.instructions])
    )
    if not trust:
        message = (
            "Codex does not take Soba's hook, so denyCommands and the question before git "
            "discards work apply only to the commands that Codex itself asks about."
        )
        bridge.emit(events.Notice(code="permissions", message=message, level="warning"))
    if bridge.thread:
        # With none named, the thread would keep the model of the run before.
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
    def __init__(self, codex: CodexConnection, bridge: AgentBridge, *, metered: bool) -> None:
        self.thread = self.model = ""
        self._codex = codex
        self._bridge = bridge
        self._metered = metered
        self._items = CodexEventTranslator(bridge)
        self._questions = ApprovalHandler(bridge, self._items, self._steer)
        self._turn: str | None = None
        self._total: Usage | None = None
        self._answering: dict[object, asyncio.Future[Any]] = {}

    async def start(self, prompt: list[Json], effort: str | None = None) -> None:
        reply = await self._codex.call(
            "turn/start", threadId=self.thread, input=prompt, effort=effort
        )
        self._turn = reply["turn"]["id"]

    async def follow(self, checksums: dict[str, int]) -> RunOutcome:
        late: list[str] = []
        while True:
            late += [text for text in self._bridge.steering() if not await self._steer(text)]
            try:
                async with asyncio.timeout(_STEERING_SECONDS):
                    message = await self._codex.inbox.get()
            except TimeoutError:
                continue
            if isinstance(message, BaseException):
                raise message
            method, params = message["method"], message.get("params") or {}
            if "id" in message:
                self._take_request(message["id"], method, params)
            elif params.get("threadId") != self.thread:
                continue
            elif method == "turn/completed":
                await self._turn_completed(params["turn"])
                if not (late := late + self._bridge.steering()):
                    return RunOutcome("completed")
                await self.start([*map(_text, late)])
                late = []
            elif method == "item/completed" and params["item"]["type"] == "userMessage":
                self._bridge.keep_thread(self.thread, checksums=checksums)
            elif ending := await self._notified(method, params):
                return ending

    async def judge(self, call: Json) -> str | None:
        """Through the inbox, so that a call is judged after all that Codex said before it."""
        verdict: asyncio.Future[Json] = asyncio.get_running_loop().create_future()
        self._answering[object()] = verdict  # so that `stop` cancels it, if it is never reached
        self._codex.inbox.put_nowait({"id": verdict, "method": HOOK, "params": call})
        return (await verdict).get("refusal")

    async def stop(self) -> None:
        """An interrupt leaves commands running, and only those in a sandbox end with Codex."""
        for task in self._answering.values():
            task.cancel()
        await asyncio.gather(*self._answering.values(), return_exceptions=True)
        with contextlib.suppress(TimeoutError, ModelError):
            async with asyncio.timeout(_STOP_SECONDS):
                if self._turn:
                    with contextlib.suppress(CodexRpcError):  # it has just ended
                        await self._codex.call(
                            "turn/interrupt", threadId=self.thread, turnId=self._turn
                        )
                await self._codex.call("thread/backgroundTerminals/clean", threadId=self.thread)
        self._items.release(last=False)
        while not self._codex.inbox.empty():  # an interrupted request was still paid for
            match self._codex.inbox.get_nowait():
                case {"method": "thread/tokenUsage/updated", "params": params}:
                    self._count(params)

    async def _turn_completed(self, turn: Json) -> None:
        self._turn = None
        await self._items.finish_unreported()
        if turn["status"] != "completed":
            raise failure(turn.get("error") or {"message": f"The turn was {turn['status']}."})
        self._items.release(last=True)

    async def _notified(self, method: str, params: Json) -> RunOutcome | None:
        emit = self._bridge.emit
        match method:
            case "item/agentMessage/delta":
                emit(events.TextDelta(text=params["delta"]))
            case "item/reasoning/summaryTextDelta" | "item/reasoning/textDelta":
                emit(events.ReasoningDelta(text=params["delta"]))
            case "item/commandExecution/outputDelta":
                self._items.output(params["itemId"], params["delta"])
            case "item/started":
                self._items.started(params["item"])
            case "item/completed":
                await self._items.completed(params["item"])
            case "rawResponseItem/completed":
                await self._items.raw(params["item"])
            case "turn/plan/updated":
                self._items.plan(params["plan"])
            case "serverRequest/resolved" if task := self._answering.get(params["requestId"]):
                task.cancel()
            case "error" if params.get("willRetry"):
                self._items.release(last=False)
                message = described(params["error"])
                emit(events.RetryNotice(message=message))
            case "thread/tokenUsage/updated":  # it comes once a request's calls are done
                await self._items.finish_unreported()
                answered = self._items.release(last=True)
                if self._count(params) and not answered:
                    return self._bridge.turn_ended()
        return None

    def _count(self, params: Json) -> bool:
        """Report a request's usage. Codex repeats the last one on a resume and on an error."""
        total, last = (
            Usage(*(params["tokenUsage"][part].get(name, 0) for name in _COUNTS))
            for part in ("total", "last")
        )
        before, self._total = self._total, total
        if params.get("turnId") != self._turn or total == before or last == Usage():
            return False
        price = price_of(self.model)
        cost = (price.cost(last) if price else None) if self._metered else 0.0
        self._bridge.usage(last, cost)
        self._bridge.context_tokens = last.input_tokens + last.output_tokens
        return True

    def _take_request(self, key: object, method: str, params: Json) -> None:
        """In a task of its own, since an answer can wait for a person while Codex goes on."""
        if not (handler := self._questions.methods.get(method)):
            error = {"code": -32601, "message": f"Soba does not serve {method}."}
            self._codex.send({"id": key, "error": error})
            return

        async def answer() -> None:
            try:
                result = await handler(params)
                if isinstance(key, asyncio.Future):
                    key.set_result(result)
                else:
                    self._codex.send({"id": key, "result": result})
            except Exception as error:
                self._codex.inbox.put_nowait(error)

        self._answering[key] = asyncio.create_task(answer())

    async def _steer(self, text: str) -> bool:
        """False if the turn ended first."""
        try:
            await self._codex.call(
                "turn/steer", threadId=self.thread, expectedTurnId=self._turn, input=[_text(text)]
            )
        except CodexRpcError:
            return False
        return True


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _checksum(value: object) -> int:
    return zlib.crc32(msgspec.json.encode(value))
