"""A session's hooks as a list: each command of the settings, and each function of an app."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast, get_args

from msgspec import Struct
from msgspec.structs import fields

from soba.config.hook_settings import HookCommand, HookSettings
from soba.config.validation import did_you_mean
from soba.core.errors import ConfigError, ToolError
from soba.core.formatting import one_line
from soba.engine.app_tools import run_in_daemon_thread
from soba.engine.user_hooks import HookEvent
from soba.session.hooks.answers import HookReply, read_answer
from soba.session.hooks.matchers import HookMatcher
from soba.session.options import HookFunction

TOOL_EVENTS = ("PreToolUse", "PostToolUse")
_EVENTS_WITHOUT_MATCHER = ("UserPromptSubmit", "Stop")


class HookHandler(Struct, frozen=True):
    """One hook."""

    event: HookEvent
    matcher: HookMatcher
    settings: HookCommand
    function: HookFunction | None = None

    @property
    def name(self) -> str:
        """What messages call it."""
        label = self.settings.command or getattr(self.function, "__name__", "function")
        return f"The {self.event} hook `{one_line(label, 80)}`"


def validate_functions(hooks: object) -> dict[str, list[HookFunction]]:
    """Check the keyword `hooks`, and return each event's functions. Raises ConfigError."""
    if not isinstance(hooks, Mapping):
        raise ConfigError('`hooks` must map events to functions, as in {"PreToolUse": function}.')
    events, functions = get_args(HookEvent), {}
    for event, given in hooks.items():
        if event not in events:
            advice = did_you_mean(str(event), events) or f" The events are: {', '.join(events)}."
            raise ConfigError(f"`hooks` has the unknown event `{event}`.{advice}")
        functions[event] = list(given) if isinstance(given, list | tuple) else [given]
        if not all(map(callable, functions[event])):
            raise ConfigError(
                f"`hooks` needs a function, or a list of them, for {event}. "
                "Commands go in the setting `hooks`."
            )
    return functions


def load_handlers(
    settings: HookSettings,
    functions: Mapping[str, Sequence[HookFunction]],
    app_tools: set[str],
    warn: Callable[[str], None],
) -> Iterator[HookHandler]:
    """Yield the hooks that can run, in order, and warn of each that cannot."""
    for field in fields(settings):
        event = cast(HookEvent, field.encode_name)
        for group in getattr(settings, field.name):
            about = f"the matcher `{one_line(group.matcher, 80)}`"
            try:
                matcher = HookMatcher("" if event in _EVENTS_WITHOUT_MATCHER else group.matcher)
            except ValueError as error:
                warn(f"The {event} hooks with {about} never run: {error}.")
                continue
            if event in TOOL_EVENTS and (mistake := matcher.likely_mistake(app_tools)):
                warn(f"The {event} hooks with {about} miss calls: {mistake}.")
            for hook in group.hooks:
                handler = HookHandler(event, matcher, hook)
                if hook.problem:
                    warn(f"A {event} hook never runs: {one_line(hook.problem, 200)}.")
                elif hook.condition and event not in TOOL_EVENTS:
                    warn(f"{handler.name} never runs: `if` is only for tool calls.")
                else:
                    yield handler
        for function in functions.get(event, ()):
            yield HookHandler(event, HookMatcher(""), HookCommand(), function)


async def call_function(
    function: HookFunction, event: HookEvent, given: dict[str, Any]
) -> HookReply:
    """Get the answer of an app's function. One that is not async runs in a thread."""
    try:
        if any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
            answer = function(given)
        else:
            answer = await run_in_daemon_thread(lambda: function(given))
        if inspect.isawaitable(answer):
            answer = await answer
    except Exception as error:
        kind = "" if isinstance(error, ToolError) else f"{type(error).__name__}: "
        return HookReply(failure=f"raised an error: {one_line(f'{kind}{error}', 2000)}")
    return read_answer(event, answer)
