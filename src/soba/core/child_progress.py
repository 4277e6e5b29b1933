"""Following a sub-agent's events, for front ends that show its progress and its steps."""

from soba.core import events
from soba.core.formatting import call_subject, describe_extent, diff_body, one_line
from soba.core.text import head_and_tail

_MAX_LINE_LENGTH = 200
_MAX_DETAIL_BYTES = 4000


def describe_step(event: events.Event) -> str:
    """One line on what a sub-agent has begun to do, or "" if `event` is no such step."""
    if not isinstance(event, events.ToolStarted):
        return ""
    return one_line(f"{event.name} {call_subject(event.name, event.arguments)}", _MAX_LINE_LENGTH)


def warning_of(child: events.ChildEvent) -> str:
    """The sub-agent's warning with its name before it, or "" if the event is no warning."""
    event = child.event
    # The parent still gets a message that its child has missed.
    if (
        isinstance(event, events.Notice)
        and event.level == "warning"
        and event.code != "not_steered"
    ):
        return f"{child.agent}: {event.message}"
    return ""


def describe_in_full(event: events.Event) -> str:
    """The lines that an event adds to the account of a sub-agent's work, each with its newline."""
    text = ""
    match event:
        case events.RunStarted():
            text = f"{event.runtime}/{event.model}"
        case events.MessageFinished(final=False):
            text = event.text.strip()
        case events.ToolStarted():
            text = f"● {describe_step(event)}"
        case events.ToolFinished():
            shown = diff_body(event.diff) or describe_extent(event.extent) or event.text
            lines = head_and_tail(shown, _MAX_DETAIL_BYTES).strip("\n").split("\n")
            text = "\n".join(f"  │ {line}" for line in lines)
        case events.Notice() if event.code not in ("progress", "not_steered"):
            text = event.message
    return text and f"{text}\n"
