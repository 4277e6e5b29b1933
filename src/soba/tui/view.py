"""From a run's events to the screen."""

from collections.abc import Sequence

from rich.text import Text

from soba.core import events, formatting
from soba.core.approvals import ApprovalRequest
from soba.core.messages import AssistantMessage, Message, UserMessage
from soba.core.results import Result
from soba.core.text import (
    apply_carriage_returns,
    escape_control_characters,
    strip_control_characters,
)
from soba.tui.language import _
from soba.tui.live import MARKS, Live
from soba.tui.markdown import Stream
from soba.tui.terminal import Terminal
from soba.tui.writing import Writer, diff_style, plain

_DIFF_LINES = 16
_OUTPUT_LINES = 5
_REPLAYED = 30
_RECEIPT_STYLES = {"changed": "accent", "passed": "good", "failed": "bad", "unchecked": "warning"}


class View(Writer):
    def __init__(self, terminal: Terminal, live: Live) -> None:
        super().__init__(terminal)
        self._live = live
        self._stream: Stream | None = None
        self._streaming = ""
        self._streamed = False
        self._calls: dict[str, events.ToolStarted] = {}
        self._shown_diffs: set[str] = set()
        self._output = ""

    def show(self, event: events.Event) -> None:
        live = self._live
        match event:
            case events.TextDelta() | events.ReasoningDelta():
                self._feed(event)
            case events.MessageFinished():
                self._end_stream()
                if not self._streamed:
                    self.markdown(event.text)
                self._streamed = False
            case events.ToolStarted():
                self._end_stream()
                self._calls[event.call_id], self._output = event, ""
                live.activity = (
                    f"{event.name} {formatting.call_subject(event.name, event.arguments)}"
                )
                live.text, live.muted = (
                    lambda: apply_carriage_returns(self._output).strip("\n"),
                    True,
                )
            case events.ToolOutput():
                self._output = (self._output + event.text)[-1500:]
            case events.ToolFinished():
                self._tool(event)
                self._rest()
            case events.ApprovalRequested():
                self._question(event.request)
                self._shown_diffs.add(event.call_id)
            case events.PlanUpdated():
                self._plan(event)
            case events.CompactionStarted():
                live.activity = _("Compacting {size} tokens", size=formatting.tokens(event.tokens))
            case events.CompactionFinished():
                before, after = map(formatting.tokens, (event.before, event.after))
                done = _("Compacted from {before} to {after} tokens.", before=before, after=after)
                self.say(_("Compacting would free too little.") if event.method == "none" else done)
                self._rest()
            case events.Notice():
                self._notice(event)
            case events.RunStarted():
                self._rest()
            case events.RunFinished():
                self._end_stream()
                self._result(event.result)
                self._streamed = False
                self._shown_diffs.clear()
        self.terminal.repaint()

    def markdown(self, text: str) -> None:
        stream = Stream(self.terminal)
        stream.feed(text)
        stream.close()

    def replay(self, messages: Sequence[Message]) -> None:
        """The end of a session that goes on."""
        shown = [m for m in messages if isinstance(m, AssistantMessage | UserMessage)]
        for message in shown[-_REPLAYED:]:
            if isinstance(message, AssistantMessage):
                self.markdown(message.text[-8000:])
                self.clipped(
                    (
                        (f"● {c.name} {c.arguments}".replace("\n", " "), "muted")
                        for c in message.calls
                    ),
                    0,
                )
            elif message.author == "user":
                self.user(message.text)

    def _rest(self) -> None:
        self._live.activity, self._live.text = _("Working"), str

    def _feed(self, delta: events.TextDelta | events.ReasoningDelta) -> None:
        thinking = isinstance(delta, events.ReasoningDelta)
        if not self._stream or self._streaming != delta.type:
            self._end_stream()
            stream = self._stream = Stream(self.terminal, "muted" if thinking else "")
            self._streaming = delta.type
            self._live.text, self._live.muted = lambda: stream.unfinished, thinking
            self._live.activity = _("Thinking") if thinking else _("Writing")
        self._streamed |= not thinking
        self._stream.feed(delta.text)

    def _end_stream(self) -> None:
        if self._stream:
            self._stream.close()
            self._stream = None
            self._rest()

    def _tool(self, result: events.ToolFinished) -> None:
        call = self._calls.pop(result.call_id, None)
        if result.name == "plan" and not result.is_error:
            return
        about = formatting.call_subject(result.name, call.arguments) if call else ""
        changes = result.diff.splitlines()[2:]
        line = Text.assemble(
            plain("● ", "bad" if result.is_error else "good"),
            plain(formatting.one_line(result.name, 80), "bold"),
            plain(f" {formatting.one_line(about, 300)}"),
        )
        if changes:
            added, removed = (sum(row.startswith(sign) for row in changes) for sign in "+-")
            line += Text.assemble((f"  +{added}", "good"), (f" -{removed}", "bad"))
        line.truncate(2 * self.terminal.width - 2, overflow="ellipsis")
        self.terminal.print(line, wrap=False)

        rows = (
            strip_control_characters(apply_carriage_returns(result.text)).strip("\n").splitlines()
        )
        if changes and result.call_id not in self._shown_diffs:
            self._some([(row, diff_style(row)) for row in changes], _DIFF_LINES)
        elif result.is_error and result.exit_code is None:
            self.say("\n".join(rows[-3:])[-600:], "bad", "  ")
        elif call and "command" in call.arguments:
            self._some([(row, "muted") for row in rows], -_OUTPUT_LINES)

    def _some(self, rows: list[tuple[str, str]], count: int) -> None:
        """The first `count` rows, or for a negative count the last."""
        hidden = len(rows) - abs(count)
        note = [(_("… more lines: {count}", count=hidden), "muted")] * (hidden > 0)
        self.clipped([*rows[:count], *note] if count > 0 else [*note, *rows[count:]])

    def _question(self, request: ApprovalRequest) -> None:
        """All of what is asked for, with nothing cut and nothing invisible."""
        self.terminal.gap()
        self.say(escape_control_characters(request.reason), "warning", "? ")
        subject = escape_control_characters(request.subject).replace("\n", "\n  ")
        self.terminal.print(plain(f"  {subject}", "bold"), wrap=False)
        self.diff(escape_control_characters(request.diff.replace("\r\n", "\n")).splitlines()[2:])
        self.terminal.bell()

    def _plan(self, event: events.PlanUpdated) -> None:
        known = [step.text for step in self._live.plan]
        if [step.text for step in event.steps] == known:
            steps = [s for s in event.steps if s.status == "done" and s not in self._live.plan]
        else:
            steps = list(event.steps)
            self.terminal.print(Text.assemble(("● ", "accent"), (_("Plan"), "bold")))
        self._live.plan = event.steps
        for step in steps:
            mark, style = MARKS[step.status]
            self.say(step.text, style, f"  {mark} ")

    def _notice(self, notice: events.Notice) -> None:
        if notice.code == "progress":
            share = f" {(notice.done or 0) / notice.total:.0%}" if notice.total else ""
            self._live.activity = notice.message + share
        elif notice.code == "steered":
            self.user(notice.message)
        else:
            self._end_stream()
            self._streamed &= notice.code != "retry"
            (self.warn if notice.level == "warning" else self.say)(notice.message)

    def _result(self, result: Result) -> None:
        self.terminal.gap()
        for line, kind in formatting.receipt(result, translate=_):
            self.say(line, _RECEIPT_STYLES[kind])
        if result.status == "cancelled":
            self.warn(_("Cancelled."))
        elif result.error:
            (self.fail if result.status == "failed" else self.warn)(result.error.message)
        self.terminal.gap()
