"""Getting a tool call from a provider that may ignore a demand for one."""

from soba.core.errors import ModelError

REMINDERS = (
    "",
    "Reply only by calling one of the tools that you have been given.",
    "A reply in words cannot be accepted. Make a tool call now, with your best arguments.",
)
"""For each try, the user message that is added to the end of the conversation, if any.

They differ, or a model at temperature 0 would repeat itself. None quotes a failed try or the
request, so a budget can reserve for them in advance.
"""
MAX_TRIES = len(REMINDERS)
REMINDER_TOKENS = 64
"""The most that a reminder adds to a request's input."""


class NoToolCall(ModelError):
    """A request demanded a tool call, and no try made one."""

    def __init__(self, *, truncated: bool) -> None:
        advice = "Choose a model that is better at calling tools, or let it answer in text."
        if truncated:
            advice = "The last try reached the output limit, so a higher limit may help."
        super().__init__(
            "no_tool_call",
            f"`tool_choice` demands a tool call, but the model called no permitted tool in "
            f"{MAX_TRIES} tries. {advice}",
        )
