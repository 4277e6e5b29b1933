"""Showing tool calls: in the live area while they run, and as a row once they have ended."""

from dataclasses import dataclass, field

from rich.text import Text

from soba.core import events, formatting
from soba.core.questions import ASK_USER
from soba.core.text import apply_carriage_returns, strip_control_characters
from soba.tui.language import _
from soba.tui.live_area import LiveArea, LiveCall
from soba.tui.output_store import Output
from soba.tui.scrollback import ScrollbackWriter, plain_text

_SHOWN_BY_THEMSELVES = ("plan", ASK_USER)
"""The tools whose calls need no row, unless they fail."""
_MAX_DIFF_LINES = 16
_MAX_OUTPUT_LINES = 5
_MAX_ERROR_LINES = 3
_MAX_ERROR_CHARACTERS = 600
_MAX_SUBJECT_CHARACTERS = 300
_MAX_LIVE_CHARACTERS = 1 << 20
_MAX_TAIL_CHARACTERS = 100_000


@dataclass
class _Call:
    """A call that has started and not ended."""

    name: str
    subject: str = ""
    prints: bool = False
    """Whether the end of its result is shown, as a command's is."""
    diff_was_shown: bool = False
    output: Output | None = None
    """What Ctrl-O opens of it while it runs."""
    child_calls: int = 0
    child_log: list[str] = field(default_factory=list)
    """For `task`, an account of the sub-agent's work so far."""

    @property
    def title(self) -> str:
        return formatting.one_line(f"{self.name} {self.subject}", _MAX_SUBJECT_CHARACTERS)


class ToolRows:
    """Follows a run's tool calls, and keeps for Ctrl-O whatever their rows leave out."""

    def __init__(self, writer: ScrollbackWriter, live: LiveArea) -> None:
        self._writer, self._live = writer, live
        self._calls: dict[str, _Call] = {}

    def start(self, event: events.ToolStarted) -> None:
        """Give a call its header in the live area."""
        call = self._calls[event.call_id] = _Call(
            event.name,
            formatting.call_subject(event.name, event.arguments),
            prints="command" in event.arguments or event.name == "jobs",
        )
        self._live.calls[event.call_id] = LiveCall(call.title)

    def add_output(self, event: events.ToolOutput) -> None:
        """Show what a running call has printed under its header."""
        if not (call := self._calls.get(event.call_id)):
            return
        live, store = self._live.calls[event.call_id], self._writer.outputs
        live.output = (live.output + event.text)[-_MAX_LIVE_CHARACTERS:]
        if not call.output:
            call.output = store.add(call.title, lambda: apply_carriage_returns(live.output))
            call.output.opens_at_end = True
            store.running.append(call.output)
        call.output.revision += 1

    def add_child_event(self, child: events.ChildEvent) -> None:
        """Update a sub-agent's one line, and the account of its work that Ctrl-O opens."""
        from soba.core.child_progress import describe_in_full, describe_step, warning_of

        if warning := warning_of(child):
            self._writer.print_warning(warning)
        if not (call := self._calls.get(child.call_id)):
            return
        event, live, store = child.event, self._live.calls[child.call_id], self._writer.outputs
        if not call.output:
            call.child_log.append(f"{call.subject}\n\n")
            call.output = store.add(call.title, lambda: "".join(call.child_log))
            call.output.opens_at_end = True
            store.running.append(call.output)
            live.progress = _count_calls(0)
        if text := describe_in_full(event):
            call.child_log.append(text)
            call.output.revision += 1
        if step := describe_step(event):
            call.child_calls += 1
            live.progress = f"{_count_calls(call.child_calls)} · {step}"
        elif isinstance(event, events.RunFinished):
            live.progress = " · ".join([_count_calls(call.child_calls), _("ended")])
        elif isinstance(event, events.Notice) and event.code == "progress":
            live.progress = formatting.one_line(event.message, _MAX_SUBJECT_CHARACTERS)

    def note_diff_shown(self, call_id: str) -> None:
        """Note that a call's diff has been printed whole, for approval."""
        if call := self._calls.get(call_id):
            call.diff_was_shown = True

    def clear(self) -> None:
        """Forget the calls that a run has left open."""
        self._calls.clear()
        self._live.calls.clear()
        self._writer.outputs.running.clear()

    def finish(self, result: events.ToolFinished) -> None:
        """Print a call's row, with the start of its diff or the end of its output."""
        call = self._calls.pop(result.call_id, None) or _Call(result.name)
        self._live.calls.pop(result.call_id, None)
        if call.output:
            self._writer.outputs.running.remove(call.output)
        if result.skipped:
            self._print_header(call, ("○ ", "muted"), Text(f"  {_('skipped')}", "muted"))
        elif call.child_log:
            self._print_child_result(call, result)
        elif call.name not in _SHOWN_BY_THEMSELVES or result.is_error:
            self._print_result(call, result)

    def _print_result(self, call: _Call, result: events.ToolFinished) -> None:
        writer, text = self._writer, result.uncut_text()
        changes = formatting.diff_body(result.diff)
        summary = Text()
        if changes:
            added, removed = formatting.count_changed_lines(result.diff)
            summary = Text.assemble((f"  +{added}", "good"), (f" -{removed}", "bad"))
        elif extent := formatting.describe_extent(result.extent, _):
            summary = Text(f"  {extent}", "muted")
        subject_is_cut = self._print_header(
            call, ("● ", "bad" if result.is_error else "good"), summary
        )
        whole = result.diff if changes else text
        if subject_is_cut:
            whole = f"{call.name} {call.subject}\n\n{whole}"

        if output := call.output:
            writer.outputs.update(output, call.title, whole, diff=bool(changes))
            output.opens_at_end = False
        else:
            output = writer.outputs.add(call.title, whole, diff=bool(changes))
        if changes and not call.diff_was_shown:
            writer.print_start(output, changes, _MAX_DIFF_LINES, is_cut=subject_is_cut)
        elif result.is_error and result.exit_code is None and not result.interrupted:
            self._print_error(output, text, is_cut=subject_is_cut)
        elif call.prints:
            rows, hidden = last_rows(text, _MAX_OUTPUT_LINES)
            if hidden or subject_is_cut or not all(map(writer.fits_row, rows)):
                writer.offer(output, hidden)
            writer.print_clipped((row, "muted") for row in rows)
        elif subject_is_cut:
            writer.offer(output)

    def _print_child_result(self, call: _Call, result: events.ToolFinished) -> None:
        writer, output = self._writer, call.output
        assert output
        writer.outputs.update(output, call.title, "".join([*call.child_log, "\n", result.text]))
        output.opens_at_end, writer.outputs.offered = False, output
        summary = Text(f"  {_count_calls(call.child_calls)} · Ctrl-O", "muted")
        self._print_header(call, ("● ", "bad" if result.is_error else "good"), summary, rows=1)
        if result.is_error:
            self._print_error(output, result.text, is_cut=False)
        elif result.changed:
            paths = formatting.one_line(", ".join(result.changed), _MAX_SUBJECT_CHARACTERS)
            writer.print_clipped([(_("Changed: {paths}", paths=paths), "muted")])

    def _print_error(self, output: Output, text: str, *, is_cut: bool) -> None:
        rows, hidden = last_rows(text, _MAX_ERROR_LINES)
        message = "\n".join(rows)
        if hidden or is_cut or len(message) > _MAX_ERROR_CHARACTERS:
            self._writer.offer(output, hidden)
        self._writer.print_text(message[-_MAX_ERROR_CHARACTERS:], "bad", "  ")

    def _print_header(
        self, call: _Call, mark: tuple[str, str], summary: Text, rows: int = 2
    ) -> bool:
        """Print a call on at most so many `rows`, and say whether that lost any of its subject."""
        terminal = self._writer.terminal
        subject = formatting.one_line(call.subject, _MAX_SUBJECT_CHARACTERS)
        line = Text.assemble(
            mark, plain_text(formatting.one_line(call.name, 80), "bold"), plain_text(f" {subject}")
        )
        room = max(10, rows * terminal.width - 2 - summary.cell_len)
        is_cut = line.cell_len > room or len(call.subject) > _MAX_SUBJECT_CHARACTERS
        line.rstrip()
        line.truncate(room, overflow="ellipsis")
        terminal.print(line + summary, wrap=False)
        return is_cut or "\n" in call.subject.strip()


def _count_calls(count: int) -> str:
    return _("1 call") if count == 1 else _("{count} calls", count=count)


def last_rows(text: str, count: int) -> tuple[list[str], int]:
    """The last `count` lines of an output as a terminal would leave them, and how many precede."""
    text = text.strip("\r\n")
    tail = strip_control_characters(apply_carriage_returns(text[-_MAX_TAIL_CHARACTERS:]))
    rows = tail.split("\n")[-count:] if text else []
    return rows, text.count("\n") + 1 - len(rows) if text else 0
