"""Sending a translated request, and correcting what the provider refuses and the app cannot fix."""

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator

from msgspec.structs import replace

from soba.core.errors import ModelError
from soba.core.events import Event, ReasoningDelta, TextDelta
from soba.core.messages import UserMessage
from soba.core.models import DefaultReasoning
from soba.core.protocols import ModelReply, ModelRequest
from soba.gateway.endpoint_quirks import QuirkLearner, refuses_field
from soba.gateway.inbound_request import InvalidRequest
from soba.gateway.model_call import ModelCall
from soba.gateway.request import GatewayRequest
from soba.gateway.translation import output_limits, reasoning_controls
from soba.gateway.translation.body_fields import output_fields, sampling_fields, unsupported_fields
from soba.gateway.translation.errors import RefusedReply, UntranslatableRequest
from soba.gateway.translation.history import pair_calls_with_results
from soba.gateway.translation.returned_state import with_checked_state
from soba.gateway.translation.tool_choice import offer_tools, permitted_tools, with_permitted_calls
from soba.gateway.translation.tool_definitions import check_tools, with_app_names, with_wire_names
from soba.models.errors import ProviderError
from soba.models.history.image_errors import lacks_vision
from soba.models.history.signed_reasoning import ReasoningMemory, ReasoningSelection
from soba.models.reasoning import refuses_temperature
from soba.models.reply_limits import limited_replies
from soba.models.request_repair import repair_request, with_unused_ids
from soba.models.request_settings import RequestSettings
from soba.models.wires import load_wire

ReplyPart = TextDelta | ReasoningDelta | ModelReply

_MAX_CORRECTIONS = 8
_OPENING = UserMessage("[The conversation begins.]", "soba")
# Responses refuses `json_object` unless its input has that word. The system prompt does not count.
_JSON_DEMAND = UserMessage("[Reply in JSON.]", "soba")
_BLAMES_STRICT = r"strict|invalid schema for function|tools\W{1,3}\d|too complex|grammar"


class RequestSender:
    """The tries at one request. What the provider refuses in one is left out of the rest."""

    def __init__(self, call: ModelCall, request: GatewayRequest) -> None:
        self._call = call
        self._quirks = QuirkLearner(call.client)
        settings = self._quirks.settings
        if settings.dialect.served_with_responses and unsupported_fields(request, settings.wire):
            self._quirks.settings = settings = replace(settings, wire="openai")
        self._has_images = any(getattr(message, "images", ()) for message in request.messages)
        if self._has_images and not settings.vision:
            raise UntranslatableRequest("images", "Leave them out")
        if permitted_tools(request) and not settings.tools:
            raise UntranslatableRequest("tools", "Leave them out")
        if fields := unsupported_fields(request, settings.wire):
            raise UntranslatableRequest(", ".join(fields))
        self._app_tools = request.tools
        request = replace(request, messages=pair_calls_with_results(request.messages))
        self._request = request if settings.wire == "ollama" else with_wire_names(request)
        check_tools(self._request.tools, settings)
        self._limit = output_limits.first_limit(call, request.max_output)
        self._reasoning = reasoning_controls.choose_reasoning(
            request.reasoning, call.runtime.info.reasoning, settings
        )
        # The memory is this request's own, so that one app's history cannot affect another's.
        self._signed_reasoning = ReasoningSelection(ReasoningMemory())
        self._refused_fields: set[str] = set()

    async def send(
        self, reminder: str = "", *, with_output: bool
    ) -> AsyncGenerator[ReplyPart, None]:
        """Make one billed try. Yield its deltas, and then its reply with only the permitted calls.

        `reminder` is added as a last user message. `with_output` applies the JSON format, if any.
        """
        corrections = 0
        while True:
            try:
                settings, sent = self._prepare(reminder, with_output)
                async with contextlib.aclosing(self._post(settings, sent)) as parts:
                    async for part in parts:
                        yield self._accept(part) if isinstance(part, ModelReply) else part
                return
            except RecursionError as error:
                raise InvalidRequest("The request is nested too deeply.") from error
            except ProviderError as error:
                if self._has_images and lacks_vision(error):
                    raise UntranslatableRequest("images", "Leave them out") from error
                corrections += 1
                is_final = self._call.used.has_begun() or corrections > _MAX_CORRECTIONS
                if is_final or not self._correct(error, settings):
                    raise

    def _prepare(self, reminder: str, with_output: bool) -> tuple[RequestSettings, ModelRequest]:
        request, settings = self._request, self._quirks.settings
        limit = max(self._limit, output_limits.least_limit(settings))
        reasoning = reasoning_controls.fit_budget(self._reasoning, limit, settings)
        settings = replace(settings, max_output=limit, reasoning=reasoning, compact_threshold=None)
        messages = [with_checked_state(message, settings) for message in request.messages]
        if not messages or (settings.wire == "anthropic" and type(messages[0]) is not UserMessage):
            messages.insert(0, _OPENING)
        if settings.wire == "openai-responses" and request.output and request.output.schema is None:
            # After the first message if it can be, as the provider's cache is keyed by that.
            messages.insert(1 if type(messages[0]) is UserMessage else 0, _JSON_DEMAND)
        if reminder:
            messages.append(UserMessage(reminder, "soba"))
        sent = repair_request(ModelRequest(request.system, messages, request.tools), settings)
        tools, extra = offer_tools(request, settings, self._refused_fields, narrow=bool(reminder))
        settings, sent = self._signed_reasoning.select(replace(sent, tools=tools), settings)
        extra |= sampling_fields(request.sampling, settings.wire)
        if with_output and request.output:
            extra |= output_fields(request.output, settings.wire)
        is_fixed = refuses_temperature(settings.reasoning, settings.wire, settings.dialect)
        return replace(
            settings,
            temperature=None if is_fixed else request.temperature,
            strict_tools=request.strict_tools & {tool.name for tool in tools},
            extra=extra,
        ), sent

    async def _post(
        self, settings: RequestSettings, sent: ModelRequest
    ) -> AsyncGenerator[ReplyPart, None]:
        used = self._call.used
        queue: asyncio.Queue[Event | None] = asyncio.Queue()
        used.reader = reader = load_wire(settings.wire).Reader(settings, queue.put_nowait)
        used.awaiting_whole_reply = not settings.stream
        with limited_replies():
            task = asyncio.create_task(self._call.client.send(settings, sent, reader))
        task.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while event := await queue.get():
                if isinstance(event, TextDelta | ReasoningDelta):
                    yield event
            reply = task.result()
        except ModelError as error:
            if error.code != "refused" or isinstance(error, ProviderError):
                raise
            reader.finished, used.awaiting_whole_reply = True, False
            reply = reader.reply(set())
            while not queue.empty():  # the text that the reader was holding back
                if isinstance(event := queue.get_nowait(), TextDelta | ReasoningDelta):
                    yield event
            message = replace(reply.message, calls=(), echo=None)
            raise RefusedReply(error, replace(reply, message=message)) from None
        finally:
            task.cancel()
            await asyncio.wait([task])
        used.awaiting_whole_reply = False
        yield reply

    def _accept(self, reply: ModelReply) -> ModelReply:
        self._quirks.confirm()
        request = self._request
        message = with_permitted_calls(reply.message, request)
        message = with_app_names(message, request.tools, self._app_tools)
        reply = replace(reply, message=self._signed_reasoning.accept(message))
        return with_unused_ids(reply, ModelRequest("", request.messages))

    def _correct(self, error: ProviderError, sent: RequestSettings) -> bool:
        """Change the next request so that it avoids `error`, and return whether anything can."""
        self._quirks.doubt()
        if self._signed_reasoning.repair(error):
            return True
        for field in ("parallel_tool_calls", "tool_choice"):
            if field in sent.extra and refuses_field(error, field):
                self._refused_fields.add(field)
                return True
        if limit := output_limits.limit_after(error, sent, self._call.used.input_tokens):
            self._limit = limit
            return True
        if self._quirks.learn(error):
            return True
        if error.code != "rejected":
            return False
        if sent.strict_tools and re.search(_BLAMES_STRICT, error.body_text):
            self._request = replace(self._request, strict_tools=frozenset())
        elif sent.temperature == 1 and "temperature" in error.body_text:  # 1 is the default
            self._request = replace(self._request, temperature=None)
        elif sent.reasoning != DefaultReasoning() and reasoning_controls.blames_reasoning(error):
            self._reasoning = DefaultReasoning()
        else:
            return False
        return True
