"""The receipt of a run whose own result is missing, as far as its events show it."""

import contextlib
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from soba.core.events import Event
from soba.core.formatting import diff_paths
from soba.core.messages import ToolEffect
from soba.core.offers import METERED
from soba.core.results import Result, Usage
from soba.engine.receipt_builder import RunReceiptBuilder

_SHELL_TOOLS = ("bash", "Bash", "exec_command")
_RELEVANT_EVENTS = ("routed", "message", "usage", "tool_started", "tool_finished", "child_event")


class _EventFields(Struct):
    """The fields that a receipt takes from an event of any type and any release."""

    type: str
    text: str = ""
    interrupted: bool = False
    call_id: str = ""
    name: str = ""
    arguments: dict[str, Any] = {}
    diff: str = ""
    changed: tuple[str, ...] = ()
    exit_code: int | None = None
    usage: Usage = Usage()
    cost: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    estimated: bool = False
    runtime: str = ""
    model: str = ""
    cost_class: str = ""
    event: "_EventFields | None" = None


class PartialReceipt:
    """Adds up a run's events. What the run did after the last of them is unknown."""

    def __init__(self, earlier: Result | None = None, cost_class: str = "") -> None:
        """`earlier` is the receipt of the events before those to come, if there were any."""
        self._earlier = earlier = earlier or Result(status="failed")
        self._text, self._usage = earlier.text, earlier.usage
        self._costs = [earlier.cost] if earlier.cost or earlier.usage != Usage() else []
        self._runtime, self._model, self._cost_class = earlier.runtime, earlier.model, cost_class
        self._estimated = earlier.cost_estimated
        self._effects: list[ToolEffect] = []
        self._open_commands: dict[str, str] = {}
        self._child_calls: set[str] = set()
        """The calls whose sub-agents' own calls have been counted."""

    def add(self, event: Event) -> None:
        """Count an event."""
        if event.type in _RELEVANT_EVENTS:
            self.add_encoded(msgspec.json.encode(event))

    def add_encoded(self, data: bytes | msgspec.Raw) -> None:
        """Count an event that is in JSON. A malformed one is skipped."""
        with contextlib.suppress(ValueError, RecursionError):
            self._add(msgspec.json.decode(data, type=_EventFields))

    def add_changes(self, paths: list[str]) -> None:
        """Count changes that were found in some other way, and that followed all the events."""
        known = {path for effect in self._effects for path in effect.changed}
        self._effects.append(ToolEffect(changed=tuple(p for p in paths if p not in known)))

    def fill(self, result: Result) -> Result:
        """Add what the events show to `result`, and mark its receipt as incomplete."""
        builder = RunReceiptBuilder()
        unfinished = (ToolEffect(command=c, interrupted=True) for c in self._open_commands.values())
        for effect in (*self._effects, *unfinished):
            builder.add(effect)
        changed, checks = builder.changes_and_checks(())
        if not changed:
            checks = (*self._earlier.checks, *checks)
        changed = (*self._earlier.changed, *changed)
        if not set(result.changed) <= set(changed):  # they did not see the last change
            checks = ()
        if result.usage.input_tokens <= self._usage.input_tokens:
            cost = self._cost()
            estimated = self._estimated and cost is not None
            result = replace(result, usage=self._usage, cost=cost, cost_estimated=estimated)
        return replace(
            result,
            text=result.text or self._text,
            runtime=result.runtime or self._runtime,
            model=result.model or self._model,
            changed=tuple(dict.fromkeys([*changed, *result.changed])),
            checks=result.checks or checks,
            receipt_complete=False,
        )

    def add_earlier_usage(self, result: Result) -> Result:
        """Make the result of a run's last attempt count the requests of all its attempts."""
        if result.usage.input_tokens >= self._usage.input_tokens:
            return result
        return replace(result, usage=self._usage, cost=self._cost(), cost_estimated=self._estimated)

    def _cost(self) -> float | None:
        """The cost so far. It is 0 only if the runtime is free, as a request may be under way."""
        if not self._costs or None in self._costs:
            return None
        total = sum(filter(None, self._costs), 0.0)
        return None if not total and self._cost_class in METERED else total

    def _add(self, event: _EventFields) -> None:
        match event.type:
            case "routed":
                self._runtime, self._model = event.runtime, event.model
                self._cost_class = event.cost_class
            case "message" if event.text.strip() and not event.interrupted:
                self._text = event.text
            case "usage":
                self._usage += event.usage
                self._costs.append(event.cost)
                self._estimated |= event.estimated
            case "tool_started" if event.name in _SHELL_TOOLS:
                if isinstance(command := event.arguments.get("command"), str):
                    self._open_commands[event.call_id] = command
            case "child_event" if (inner := event.event) and inner.type.startswith("tool_"):
                self._add(replace(inner, call_id=f"{event.call_id}/{inner.call_id}"))
                self._child_calls.add(event.call_id)
            case "tool_finished" if event.call_id not in self._child_calls:
                self._effects.append(_effect_of(event, self._open_commands.pop(event.call_id, "")))


def _effect_of(event: _EventFields, command: str) -> ToolEffect:
    """What a finished call did. An older worker names changed files only in its diffs."""
    effect = ToolEffect(changed=event.changed or diff_paths(event.diff))
    # With no exit code, it was refused, timed out or was left in the background.
    if not command or (event.exit_code is None and not event.interrupted):
        return effect
    from soba.policy.check_commands import pipe_may_hide_failure

    return replace(
        effect,
        command=command,
        exit_code=event.exit_code,
        exit_code_hidden=event.exit_code == 0 and pipe_may_hide_failure(command),
        interrupted=event.interrupted,
    )
