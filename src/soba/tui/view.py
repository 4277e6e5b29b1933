"""Showing a session's events in the interface."""

from rich.text import Text

from soba.core import events, formatting
from soba.core.approvals import ApprovalRequest
from soba.core.ports import PortNotice
from soba.core.results import Result
from soba.core.text import escape_control_characters
from soba.tui.language import _
from soba.tui.live_area import PLAN_MARKS, LiveArea
from soba.tui.markdown import MarkdownStream
from soba.tui.scrollback import ScrollbackWriter, plain_text
from soba.tui.terminal import Terminal
from soba.tui.tool_rows import ToolRows

_QUESTION_ROWS = 8
_RECEIPT_STYLES = {
    "runtime": "muted",
    "changed": "accent",
    "passed": "good",
    "failed": "bad",
    "unchecked": "warning",
}


class View(ScrollbackWriter):
    """Turns a session's events into scrollback text and updates of the live area."""

    def __init__(self, terminal: Terminal, live: LiveArea) -> None:
        super().__init__(terminal)
        self._live = live
        self._stream: MarkdownStream | None = None
        self._stream_type = ""
        self._text_was_streamed = False
        self._tools = ToolRows(self, live)

    def show(self, event: events.Event) -> None:
        """Display one event. A kind of event that has no display is ignored."""
        live = self._live
        match event:
            case events.TextDelta() | events.ReasoningDelta():
                self._feed_stream(event)
            case events.MessageFinished():
                self._end_stream()
                if not self._text_was_streamed:
                    self.print_markdown(event.text)
                self._text_was_streamed = False
            case events.ToolStarted():
                self._end_stream()
                self._tools.start(event)
                live.activity = ""
            case events.ToolOutput():
                self._tools.add_output(event)
            case events.ToolFinished():
                self._tools.finish(event)
                self._reset_activity()
            case events.ApprovalRequested():
                self._print_approval_request(event.request)
                self._tools.note_diff_shown(event.call_id)
            case events.ApprovalResolved():
                self.outputs.offered = None  # it was the request, which is no longer of interest
            case events.PlanUpdated():
                self._print_plan(event)
            case events.CompactionStarted():
                live.activity = _("Compacting {size} tokens", size=formatting.tokens(event.tokens))
            case events.CompactionFinished():
                before, after = map(formatting.tokens, (event.before, event.after))
                done = _("Compacted from {before} to {after} tokens.", before=before, after=after)
                self.print_text(
                    _("Compacting would free too little.") if event.method == "none" else done
                )
                self._reset_activity()
            case events.Notice():
                self._show_notice(event)
            case events.ChildEvent():
                self._tools.add_child_event(event)
            case events.RunStarted():
                self._reset_activity()
            case events.RunFinished():
                self._end_stream()
                self._print_result(event.result)
                self._text_was_streamed = False
                self._tools.clear()
        self.terminal.request_repaint()

    def print_markdown(self, text: str) -> None:
        """Print a complete Markdown text, as it would have looked if streamed."""
        stream = MarkdownStream(self.terminal)
        stream.feed(text)
        stream.close()

    def print_receipt(self, result: Result, *, only_changes: bool = False) -> None:
        """Print what a run changed, and how that was checked."""
        for line, kind in formatting.receipt(result, translate=_):
            if kind == "changed" or not only_changes:
                self.print_text(line, _RECEIPT_STYLES[kind])

    def _reset_activity(self) -> None:
        self._live.activity, self._live.text = "" if self._live.calls else _("Working"), str

    def _feed_stream(self, delta: events.TextDelta | events.ReasoningDelta) -> None:
        thinking = isinstance(delta, events.ReasoningDelta)
        if not self._stream or self._stream_type != delta.type:
            self._end_stream()
            stream = self._stream = MarkdownStream(self.terminal, "muted" if thinking else "")
            self._stream_type = delta.type
            self._live.text, self._live.muted = lambda: stream.unfinished, thinking
            self._live.activity = _("Thinking") if thinking else _("Writing")
        self._text_was_streamed |= not thinking
        self._stream.feed(delta.text)

    def _end_stream(self) -> None:
        if self._stream:
            self._stream.close()
            self._stream = None
            self._reset_activity()

    def _print_approval_request(self, request: ApprovalRequest) -> None:
        """Print all of what is to be approved, with nothing cut and nothing invisible."""
        self.terminal.blank_line()
        self.print_text(escape_control_characters(request.reason), "warning", "? ")
        subject = escape_control_characters(request.host or request.subject).replace("\n", "\n  ")
        self.terminal.print(plain_text(f"  {subject}", "bold"), wrap=False)
        if request.host:  # it can be wider than that one port
            self.print_text("  " + _("A lasting answer covers {scope}.", scope=request.scope))
        diff = formatting.diff_body(request.diff.replace("\r\n", "\n"))
        self.print_diff(escape_control_characters(diff).splitlines())
        self._keep_request(request, diff)
        self.terminal.bell()

    def _keep_request(self, request: ApprovalRequest, diff: str) -> None:
        """Keep a request for Ctrl-O, and say so if its start has left the screen."""
        subject = request.host or request.subject
        text = f"{request.reason}\n\n{subject}\n\n{diff}".rstrip("\n")
        title = _("Asked to allow: {subject}", subject=subject[:200])
        output = self.outputs.offered = self.outputs.add(title, text, diff=bool(diff))
        rows = text.count("\n") + len(text) // self.terminal.width
        if rows > self.terminal.height - _QUESTION_ROWS:
            self.offer(output)

    def _print_plan(self, event: events.PlanUpdated) -> None:
        known = [step.text for step in self._live.plan]
        if [step.text for step in event.steps] == known:
            steps = [s for s in event.steps if s.status == "done" and s not in self._live.plan]
        else:
            steps = list(event.steps)
            self.terminal.print(Text.assemble(("● ", "accent"), (_("Plan"), "bold")))
        self._live.plan = event.steps
        for step in steps:
            mark, style = PLAN_MARKS[step.status]
            self.print_text(step.text, style, f"  {mark} ")

    def _show_notice(self, notice: events.Notice) -> None:
        if notice.code == "progress":
            share = f" {(notice.done or 0) / notice.total:.0%}" if notice.total else ""
            self._live.activity = notice.message + share
        elif notice.code == "steered":
            self.print_user_text(notice.message)
        elif isinstance(notice, PortNotice) and notice.code == "port_private":
            self._end_stream()
            offer = _(
                "A job is listening on port {port}, inside the sandbox. "
                "To reach it: /publish {port}",
                port=notice.port,
            )
            self.print_text(offer, "accent")
        else:
            if notice.code == "handoff":
                self._live.plan = ()  # it was the last runtime's
            # A job can end in the middle of a reply, whose Markdown must then go on.
            if notice.code not in ("job_ended", "command_stopped"):
                self._end_stream()
            self._text_was_streamed &= not isinstance(notice, events.RetryNotice)
            (self.print_warning if notice.level == "warning" else self.print_text)(notice.message)

    def _print_result(self, result: Result) -> None:
        self.terminal.blank_line()
        self.print_receipt(result)
        if result.status == "cancelled":
            self.print_warning(_("Cancelled."))
        elif result.error:
            (self.print_error if result.status == "failed" else self.print_warning)(
                result.error.message
            )
        self.terminal.blank_line()
