"""The `plan` tool: the to-do list that the user sees."""

from typing import Any

import msgspec

from soba.core.errors import ToolError
from soba.core.events import PlanUpdated
from soba.core.messages import PlanStep, ToolEffect
from soba.core.protocols import ToolContext, ToolResult, ToolSpec

_STATUSES = ["pending", "active", "done"]


class _Arguments(msgspec.Struct):
    steps: list[PlanStep | str]


class PlanTool:
    """The tool with which a model shows the user its to-do list."""

    read_only = True
    spec = short_spec = ToolSpec(
        "plan",
        "Show the user your to-do list for a long task. Send the whole list each time.",
        {
            "type": "object",
            "properties": {
                "steps": {
                    "type": "array",
                    "items": {
                        "type": "object",
                        "properties": {
                            "text": {"type": "string"},
                            "status": {"type": "string", "enum": _STATUSES},
                        },
                        "required": ["text", "status"],
                    },
                }
            },
            "required": ["steps"],
        },
    )

    async def run(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        """Replace the whole plan, and emit it as a `PlanUpdated` event."""
        try:
            args = msgspec.convert(arguments, _Arguments, strict=False)
        except msgspec.ValidationError as error:
            raise ToolError(
                f'{error}. Send {{"steps": [{{"text": "...", "status": "pending"}}]}}, '
                f"where a status is one of: {', '.join(_STATUSES)}."
            ) from None
        steps = tuple(PlanStep(step) if isinstance(step, str) else step for step in args.steps)
        if not all(step.text.strip() for step in steps):
            raise ToolError("Every step needs a `text`.")
        context.emit(PlanUpdated(steps=steps))
        done = sum(step.status == "done" for step in steps)
        return ToolResult(
            f"Plan updated: {done} of {len(steps)} done.", effect=ToolEffect(plan=steps)
        )
