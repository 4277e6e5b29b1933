"""The replies that a test scripts, and the order in which they are played."""

import collections
import inspect
import threading
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct

from soba.core import messages
from soba.core.app_values import encode_app_value
from soba.core.clock import new_id
from soba.core.errors import ModelError, SobaError
from soba.core.messages import AssistantMessage
from soba.testing.requests import Request


class ToolCall:
    """A scripted call of the tool `name`, which is the app's or one of Soba's own."""

    def __init__(self, name: str, /, **arguments: Any) -> None:
        if not isinstance(name, str):
            raise TypeError(f"A ToolCall takes the tool's name as a string, not {name!r}.")
        self.name = name
        self.arguments = arguments

    def __repr__(self) -> str:
        arguments = "".join(f", {name}={value!r}" for name, value in self.arguments.items())
        return f"ToolCall({self.name!r}{arguments})"


class Failure(Struct, frozen=True):
    """A scripted model request that fails for good. The run ends with this `Result.error`."""

    code: str
    message: str = "The scripted model failed."


_Reply = AssistantMessage | Failure | SobaError
_Step = _Reply | Callable[[Request], Any]


class Script:
    """A queue of replies that any number of threads play from."""

    def __init__(self) -> None:
        self.requests: list[Request] = []
        self.faults: list[BaseException] = []
        """What went wrong with the script itself, which an app may hide by handling a failure."""
        self._steps: collections.deque[_Step] = collections.deque()
        self._added = 0
        self._lock = threading.Lock()

    @property
    def remaining(self) -> int:
        """The number of replies that have not been played."""
        return len(self._steps)

    def add(self, replies: Iterable[Any]) -> None:
        """Append replies. If one is malformed, raises TypeError and appends none."""
        steps = [reply if _is_function(reply) else _parse_reply(reply) for reply in replies]
        with self._lock:
            self._steps += steps
            self._added += len(steps)

    def raise_if_refused(self) -> None:
        """If the next reply is an exception, which keeps a run from starting, play it."""
        with self._lock:
            if self._steps and isinstance(error := self._steps[0], SobaError):
                self._steps.popleft()
                raise error

    async def reply_to(self, request: Request) -> AssistantMessage:
        """Record `request` and play the next reply. Raises SobaError if that is a failure."""
        with self._lock:
            self.requests.append(request)
            number = len(self.requests)
            step = self._steps.popleft() if self._steps else None
        if step is None:
            last = request.messages[-1]
            message = (
                f"The script has run out: request {number} has no reply, as the ScriptedModel was "
                f"given {self._added}. Its last message, from the {last['role']}, is: "
                f"{last['content'][:500]!r}"
            )
            self.faults.append(AssertionError(message))
            raise ModelError("script_exhausted", message)
        reply = await self._call(step, request) if callable(step) else step
        if isinstance(reply, Failure):
            raise ModelError(reply.code, reply.message)
        if isinstance(reply, SobaError):
            raise reply
        return reply

    async def _call(self, function: Callable[[Request], Any], request: Request) -> _Reply:
        try:
            reply = function(request)
            return _parse_reply(await reply if inspect.isawaitable(reply) else reply)
        except Exception as error:
            self.faults.append(error)
            raise ModelError(
                "script_error", f"A function in the script raised {error!r}"
            ) from error


def _is_function(reply: Any) -> bool:
    return callable(reply) and not isinstance(reply, type)


def _parse_reply(reply: Any) -> _Reply:
    if isinstance(reply, Failure | SobaError):
        return reply
    if isinstance(reply, str):
        return AssistantMessage(reply)
    if isinstance(reply, ToolCall):
        return _parse_turn([reply])
    if isinstance(reply, list | tuple):
        return _parse_turn(list(reply))
    if reply is None or isinstance(reply, BaseException | type | bytes):
        raise TypeError(
            f"{reply!r} is not a reply. Give text, a ToolCall, a typed answer, a Failure, "
            "a SobaError or a function."
        )
    return AssistantMessage(encode_app_value(reply).decode())


def _parse_turn(parts: list[Any]) -> AssistantMessage:
    text = parts.pop(0) if parts and isinstance(parts[0], str) else ""
    if not parts or not all(isinstance(part, ToolCall) for part in parts):
        raise TypeError(
            "A list is one reply: ToolCalls, which may follow one text. Give each reply as an "
            "argument of its own, and an answer that is a JSON array as text."
        )
    calls = (
        messages.ToolCall(f"call_{new_id()}", call.name, encode_app_value(call.arguments).decode())
        for call in parts
    )
    return AssistantMessage(text, calls=tuple(calls))
