"""Showing a run: the answer on standard output, and progress on standard error."""

import re
import shutil
import sys
import time

import msgspec

from soba.cli.style import AnsiStyle
from soba.core import events, formatting
from soba.core.results import CHECK_FAILED, Result
from soba.core.text import strip_control_characters

_MAX_DIFF_LINES = 20
_MAX_OUTPUT_LINES = 5
_PLAN_MARKS = {"pending": "[ ]", "active": "[>]", "done": "[x]"}
_RECEIPT_COLOURS = {
    "runtime": None,
    "changed": "bold",
    "passed": "green",
    "failed": "red",
    "unchecked": "yellow",
}

# JSON may hold these as they are, but a terminal, or a reader that splits lines, acts on them.
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def print_json(value: object, *, indent: int = 0) -> None:
    """Print `value` as JSON and a newline, escaping what a terminal would act on."""
    data = msgspec.json.encode(value)
    text = (msgspec.json.format(data, indent=indent) if indent else data).decode()
    sys.stdout.buffer.write(
        _UNSAFE_IN_JSON.sub(lambda c: f"\\u{ord(c[0]):04x}", text).encode() + b"\n"
    )
    sys.stdout.buffer.flush()


class JsonOutput:
    """Prints a run as JSON lines, for `--json`."""

    def show(self, event: events.Event) -> None:
        """Print one event as a line of JSON."""
        print_json(event)


class PlainOutput:
    """Prints a run as plain text: its answer to stdout, and its progress to stderr.

    At a terminal the model's text is streamed. Anywhere else, stdout gets only the final answer.
    With an output schema, it gets only the validated JSON, and nothing if the run has none.
    """

    def __init__(
        self, style: AnsiStyle, resumable: bool, has_check: bool, has_schema: bool = False
    ) -> None:
        self._style = style
        self._resumable = resumable
        self._has_check = has_check
        self._unchecked_answer = ""
        """An answer that is held back, since a failed check would lead to another."""
        self._has_schema = has_schema
        self._streaming = sys.stdout.isatty() and not has_schema
        self._mid_text = False
        self._status = ""
        """The text of the status line, which is redrawn in place."""
        self._is_asking = False
        """Whether a question is on the last line, where a running command's status would be."""
        self._stage: tuple[str, int] | None = None
        self._started_at = time.monotonic()

    def show(self, event: events.Event) -> None:
        """Print one event. A kind of event that has no text is ignored."""
        match event:
            case events.TextDelta():
                if self._streaming:
                    self._stream_text(event.text)
            case events.ReasoningDelta() if not self._mid_text:
                self._redraw_status("Thinking…")
            case events.MessageFinished():
                self._print_message(event)
            case events.ToolStarted() if event.name != "plan":
                subject = formatting.one_line(
                    formatting.call_subject(event.name, event.arguments), 200
                )
                name = self._style(f"• {formatting.one_line(event.name, 80)}", "cyan")
                self._print_styled(f"{name} {subject}".rstrip())
            case events.ToolOutput() if event.text.strip():
                self._redraw_status(
                    "  " + strip_control_characters(event.text).strip().rpartition("\n")[2]
                )
            case events.ToolFinished():
                self._print_tool_result(event)
            case events.ApprovalRequested():
                self._end_line()
                self._is_asking = True
            case events.ApprovalResolved():
                self._is_asking = False
            case events.PlanUpdated():
                for step in event.steps:
                    self._print_text(
                        f"{_PLAN_MARKS[step.status]} {formatting.one_line(step.text, 200)}", "cyan"
                    )
            case events.CompactionStarted():
                self._print_text(f"Compacting {formatting.tokens(event.tokens)} tokens…", "dim")
            case events.CompactionFinished(method="none"):
                self._print_text("The history is kept, as compacting would free too little.", "dim")
            case events.CompactionFinished():
                self._print_text(f"Compacted to {formatting.tokens(event.after)} tokens.", "dim")
            case events.Notice(code="progress"):
                self._show_progress(event)
            case events.Notice(level="warning"):
                if event.code in (CHECK_FAILED, "handoff") and self._unchecked_answer:
                    self._print_text(self._unchecked_answer)
                    self._unchecked_answer = ""
                self._print_text(f"Warning: {event.message}", "yellow")
            case events.Notice():
                self._print_text(event.message, "dim")
            case events.ChildEvent():
                self._show_child_event(event)
            case events.RunFinished():
                self._print_summary(event.result)

    def _show_child_event(self, child: events.ChildEvent) -> None:
        """Give a sub-agent's steps the status line. Only its edits and warnings stay."""
        from soba.core.child_progress import describe_step, warning_of

        if warning := warning_of(child):
            self._print_text(f"Warning: {warning}", "yellow")
        elif step := describe_step(child.event):
            self._redraw_status(f"  {child.agent}: {step}")
        elif isinstance(child.event, events.ToolFinished) and (changed := child.event.changed):
            paths = formatting.one_line(", ".join(changed), 200)
            self._print_text(f"  {child.agent} changed {paths}", "dim")

    def _stream_text(self, text: str) -> None:
        self._redraw_status("")
        text = (
            strip_control_characters(text)
            if self._mid_text
            else strip_control_characters(text).lstrip("\n")
        )
        self._mid_text |= bool(text)
        print(text, end="", flush=True)

    def _print_message(self, message: events.MessageFinished) -> None:
        self._end_line()
        if self._streaming or not message.text.strip():
            return
        answer = strip_control_characters(message.text).strip("\n")
        if not message.final:
            self._print_text(message.text.strip())
        elif self._has_schema:
            return
        elif self._has_check:
            self._unchecked_answer = "\n".join(filter(None, [self._unchecked_answer, answer]))
        else:
            print(answer, flush=True)

    def _print_tool_result(self, result: events.ToolFinished) -> None:
        if result.diff:
            body = formatting.diff_body(result.diff)
            lines = [self._style.diff_line(line[:200]) for line in body.splitlines()]
            self._print_indented(lines[:_MAX_DIFF_LINES], len(lines) - _MAX_DIFF_LINES)
        elif result.is_error or result.exit_code is not None:
            lines = strip_control_characters(result.text).strip().splitlines()
            is_output = result.exit_code is not None or result.interrupted
            shown = lines[-_MAX_OUTPUT_LINES:] if is_output else lines[:_MAX_OUTPUT_LINES]
            colour = "dim" if is_output else "red"
            self._print_indented([self._style(line[:300], colour) for line in shown], 0)
        elif extent := formatting.describe_extent(result.extent):
            self._print_indented([self._style(extent, "dim")], 0)

    def _print_indented(self, lines: list[str], more: int) -> None:
        for line in lines:
            self._print_styled(f"  {line}")
        if more > 0:
            self._print_text(f"  … {more} more lines", "dim")

    def _show_progress(self, notice: events.Notice) -> None:
        if not notice.total:
            self._print_text(f"{notice.message}…", "dim")
            return
        share = min(1, (notice.done or 0) / notice.total)
        amounts = f"{share:4.0%} of {notice.total / 1e9:.2f} GB"
        if self._style.can_redraw and share < 1:
            filled = round(share * 24)
            self._redraw_status(f"{notice.message} [{'#' * filled}{'.' * (24 - filled)}] {amounts}")
        elif (stage := (notice.message, int(share * 10))) != self._stage:
            self._stage = stage
            self._print_text(f"{notice.message} {amounts}", "dim")

    def _print_summary(self, result: Result) -> None:
        self._end_line()
        if self._unchecked_answer:
            print(self._unchecked_answer, flush=True)
            self._unchecked_answer = ""
        if self._has_schema and result.status == "completed":
            print_json(result.output)
        for text, kind in formatting.receipt(result):
            self._print_text(text, _RECEIPT_COLOURS[kind])
        if result.error:
            self._print_text(f"soba: {result.error.message}", "red")
        usage = result.usage
        if usage.input_tokens or result.status != "failed":
            cached = ""
            if usage.cached_tokens:
                cached = f" ({formatting.tokens(usage.cached_tokens)} cached)"
            counts = f"{formatting.tokens(usage.input_tokens)} in{cached}, "
            counts += f"{formatting.tokens(usage.output_tokens)} out"
            facts = [
                f"{result.runtime}/{result.model}",
                counts if usage.input_tokens else "",
                "cost unknown"
                if result.cost is None
                else formatting.run_cost(result.cost, result.cost_estimated),
                f"{time.monotonic() - self._started_at:.1f} s",
                f"soba -s {result.session_id}" if self._resumable else "",
            ]
            self._print_text(" · ".join(filter(None, facts)), "dim")

    def _print_text(self, text: str, colour: str | None = None) -> None:
        self._print_styled(self._style(text, colour))

    def _print_styled(self, styled: str) -> None:
        self._end_line()
        print(styled, file=sys.stderr, flush=True)

    def _end_line(self) -> None:
        """Leave the cursor at the start of an empty line."""
        self._redraw_status("")
        if self._mid_text:
            self._mid_text = False
            print(flush=True)

    def _redraw_status(self, status: str) -> None:
        if self._style.can_redraw and status != self._status and not self._is_asking:
            self._status = status
            fitted = status.expandtabs()[: shutil.get_terminal_size().columns - 1]
            # With wrapping off, wide characters cannot push the line onto a second row.
            sys.stderr.write(f"\r\x1b[K\x1b[?7l{self._style(fitted, 'dim')}\x1b[?7h\r")
            sys.stderr.flush()
