"""Showing a run: the answer on standard output, and progress on standard error."""

import re
import shutil
import sys
import time

import msgspec

from soba.cli.style import Style
from soba.core import events, formatting
from soba.core.results import Result
from soba.core.text import strip_control_characters

_DIFF_LINES = 20
_OUTPUT_LINES = 5
_MARKS = {"pending": "[ ]", "active": "[>]", "done": "[x]"}
_RECEIPT_COLOURS = {"changed": "bold", "passed": "green", "failed": "red", "unchecked": "yellow"}

# JSON may hold these as they are, but a terminal, or a reader that splits lines, acts on them.
_RAW_IN_JSON = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def print_json(value: object, *, indent: int = 0) -> None:
    data = msgspec.json.encode(value)
    text = (msgspec.json.format(data, indent=indent) if indent else data).decode()
    sys.stdout.buffer.write(
        _RAW_IN_JSON.sub(lambda c: f"\\u{ord(c[0]):04x}", text).encode() + b"\n"
    )
    sys.stdout.buffer.flush()


class JsonOutput:
    def show(self, event: events.Event) -> None:
        print_json(event)


class PlainOutput:
    """At a terminal the model's text is streamed. Anywhere else, stdout gets the answer alone."""

    def __init__(self, style: Style, resumable: bool) -> None:
        self._style = style
        self._resumable = resumable
        self._streaming = sys.stdout.isatty()
        self._mid_text = False
        self._status = ""
        """What the line that is being redrawn says."""
        self._stage: tuple[str, int] | None = None
        self._began = time.monotonic()

    def show(self, event: events.Event) -> None:
        match event:
            case events.TextDelta():
                if self._streaming:
                    self._stream(event.text)
            case events.ReasoningDelta() if not self._mid_text:
                self._redraw("Thinking…")
            case events.MessageFinished():
                self._message(event)
            case events.ToolStarted() if event.name != "plan":
                about = formatting.one_line(
                    formatting.call_subject(event.name, event.arguments), 200
                )
                name = self._style(f"• {formatting.one_line(event.name, 80)}", "cyan")
                self._line(f"{name} {about}".rstrip())
            case events.ToolOutput() if event.text.strip():
                self._redraw(
                    "  " + strip_control_characters(event.text).strip().rpartition("\n")[2]
                )
            case events.ToolFinished():
                self._tool_result(event)
            case events.ApprovalRequested():
                self._settle()
            case events.PlanUpdated():
                for step in event.steps:
                    self._say(
                        f"{_MARKS[step.status]} {formatting.one_line(step.text, 200)}", "cyan"
                    )
            case events.CompactionStarted():
                self._say(f"Compacting {formatting.tokens(event.tokens)} tokens…", "dim")
            case events.CompactionFinished(method="none"):
                self._say("The history is kept, as compacting would free too little.", "dim")
            case events.CompactionFinished():
                self._say(f"Compacted to {formatting.tokens(event.after)} tokens.", "dim")
            case events.Notice(code="progress"):
                self._progress(event)
            case events.Notice(level="warning"):
                self._say(f"Warning: {event.message}", "yellow")
            case events.Notice():
                self._say(event.message, "dim")
            case events.RunFinished():
                self._finish(event.result)

    def _stream(self, text: str) -> None:
        self._redraw("")
        text = (
            strip_control_characters(text)
            if self._mid_text
            else strip_control_characters(text).lstrip("\n")
        )
        self._mid_text |= bool(text)
        print(text, end="", flush=True)

    def _message(self, message: events.MessageFinished) -> None:
        self._settle()
        if self._streaming or not message.text.strip():
            return
        if message.final:
            print(strip_control_characters(message.text).strip("\n"), flush=True)
        else:
            self._say(message.text.strip())

    def _tool_result(self, result: events.ToolFinished) -> None:
        if result.diff:
            lines = [self._style.diff_line(line[:200]) for line in result.diff.splitlines()[2:]]
            self._indented(lines[:_DIFF_LINES], len(lines) - _DIFF_LINES)
        elif result.is_error or result.exit_code is not None:
            lines = strip_control_characters(result.text).strip().splitlines()
            shown = (
                lines[-_OUTPUT_LINES:] if result.exit_code is not None else lines[:_OUTPUT_LINES]
            )
            colour = "red" if result.is_error and result.exit_code is None else "dim"
            self._indented([self._style(line[:300], colour) for line in shown], 0)

    def _indented(self, lines: list[str], more: int) -> None:
        for line in lines:
            self._line(f"  {line}")
        if more > 0:
            self._say(f"  … {more} more lines", "dim")

    def _progress(self, notice: events.Notice) -> None:
        if not notice.total:
            self._say(f"{notice.message}…", "dim")
            return
        share = min(1, (notice.done or 0) / notice.total)
        amounts = f"{share:4.0%} of {notice.total / 1e9:.2f} GB"
        if self._style.live and share < 1:
            filled = round(share * 24)
            self._redraw(f"{notice.message} [{'#' * filled}{'.' * (24 - filled)}] {amounts}")
        elif (stage := (notice.message, int(share * 10))) != self._stage:
            self._stage = stage
            self._say(f"{notice.message} {amounts}", "dim")

    def _finish(self, result: Result) -> None:
        self._settle()
        for text, kind in formatting.receipt(result):
            self._say(text, _RECEIPT_COLOURS[kind])
        if result.error:
            self._say(f"soba: {result.error.message}", "red")
        usage = result.usage
        if usage.input_tokens or result.status != "failed":
            cached = f" ({formatting.tokens(usage.cached_tokens)} cached)" * bool(
                usage.cached_tokens
            )
            counts = f"{formatting.tokens(usage.input_tokens)} in{cached}, "
            counts += f"{formatting.tokens(usage.output_tokens)} out"
            facts = [
                f"{result.runtime}/{result.model}",
                counts if usage.input_tokens else "",
                "cost unknown" if result.cost is None else formatting.dollars(result.cost),
                f"{time.monotonic() - self._began:.1f} s",
                f"soba -s {result.session_id}" if self._resumable else "",
            ]
            self._say(" · ".join(filter(None, facts)), "dim")

    def _say(self, text: str, colour: str | None = None) -> None:
        self._line(self._style(text, colour))

    def _line(self, styled: str) -> None:
        self._settle()
        print(styled, file=sys.stderr, flush=True)

    def _settle(self) -> None:
        """Leave the cursor at the start of an empty line."""
        self._redraw("")
        if self._mid_text:
            self._mid_text = False
            print(flush=True)

    def _redraw(self, status: str) -> None:
        if self._style.live and status != self._status:
            self._status = status
            fitted = status.expandtabs()[: shutil.get_terminal_size().columns - 1]
            # With wrapping off, wide characters cannot push the line onto a second row.
            sys.stderr.write(f"\r\x1b[K\x1b[?7l{self._style(fitted, 'dim')}\x1b[?7h\r")
            sys.stderr.flush()
