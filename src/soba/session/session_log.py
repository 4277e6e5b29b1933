"""A session's log file as the session writes it. A failure to write never ends a run."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from soba.config.loader import Config
from soba.config.worktree_records import require_same_worktree
from soba.core.capsule import CompactionCapsule
from soba.core.clock import new_id
from soba.core.errors import ConfigError
from soba.core.events import Emit, Notice
from soba.core.formatting import plural
from soba.core.messages import Message
from soba.engine.conversation import Conversation
from soba.store import sessions
from soba.store.branches import history_entries, history_lines, numbered
from soba.store.journal import AppendOnlyJournal
from soba.store.log_entries import (
    CHECKPOINT_START,
    DETACHED_THREAD,
    CompactionCheckpoint,
    Entry,
    LastUsedRuntime,
    LogEntryIds,
    Rewind,
    RunEndLogEntry,
    RunStartLogEntry,
    TouchedPaths,
    decode_entry,
    encode_entry,
    update_served_by,
)
from soba.store.log_state import LogState
from soba.store.prompt_state import PromptState
from soba.store.session_lookup import find_session

_MAX_KNOWN_CHANGES = 100  # more runs than a workspace keeps the snapshots of


class SessionLog:
    """The `ConversationLog` of a local session. Its file is created by the first run."""

    def __init__(
        self, config: Config, resume: str | None, save: bool, notify: Emit, name: str | None
    ) -> None:
        self._workspace = config.workspace
        self._notify = notify
        self.is_saved = save
        self.has_begun = resume is not None
        """Whether there is a log yet."""
        self.new_runs: list[str] = []
        """The ids of the runs that have begun since the SessionStart hooks last ran."""
        self._warned = False
        self._last_entry_id: str | None = None
        self.served_by: LastUsedRuntime | None = None
        self.prompt_state: PromptState | None = None
        self._prompt_is_logged = True
        self.touched = TouchedPaths()
        self._touched_is_logged = True
        self.known_changes: dict[str, bool] = {}
        """Whether the model takes each of the latest runs' changes to be in place, by run id."""
        self._unlogged_changes: dict[str, bool] = {}
        if resume is None:
            self.id = name or new_id()
            # Even a session that is not saved needs a log, for `recall`.
            self._journal = AppendOnlyJournal(config.session_folder / f"{self.id}.jsonl", keep=save)
            self.conversation = Conversation(self)
        elif save:
            if header := sessions.read_header(path := find_session(config.session_folder, resume)):
                require_same_worktree(config.home, Path(header.workspace), config.workspace)
            self._resume(sessions.resume(path))
        else:
            raise ConfigError("A resumed session is always saved. Drop one of the two options.")

    def _resume(self, resumed: sessions.ResumedSession) -> None:
        self._journal, path = resumed.journal, resumed.journal.path
        self.id = path.stem
        self._continue_from(resumed.state)
        if resumed.state.damaged:
            lines = plural(resumed.state.damaged, "line")
            self._warn("damaged_log", f"Skipped {lines} that cannot be read in {path}.")
        if resumed.header and (began := resumed.header.workspace) != str(self._workspace):
            self._warn(
                "workspace", f"This session began in {began}, and is now in {self._workspace}."
            )

    def _restore(self, state: LogState) -> None:
        self._last_entry_id = state.last_line.entry_id if state.last_line else None
        self.prompt_state, self.touched = state.prompt_state, state.touched
        self.known_changes, self._unlogged_changes = state.known_changes, {}

    def _continue_from(self, state: LogState) -> None:
        self._restore(state)
        self.served_by = state.served_by
        self.conversation = Conversation(
            self, state.messages, state.capsule, compacted=state.compacted, thread=state.thread
        )

    @property
    def path(self) -> Path:
        """The log's file."""
        return self._journal.path

    def begin_run(
        self, prompt: str, entry: RunStartLogEntry, opening: Sequence[Message] = ()
    ) -> None:
        """Log the start of a run. The first prompt becomes the session's title.

        A new log first gets the `opening` messages. They are in no run, so a rewind keeps them.
        """
        self._warned = False
        self.served_by = update_served_by(entry, self.served_by)
        self.new_runs.append(entry.run_id)
        if not self.has_begun:
            self.has_begun = True
            self.append(sessions.header_for(self.id, self._workspace, prompt))
            for message in opening:
                self.conversation.add(message)
        self.append(entry)

    def append(self, entry: Entry) -> None:
        """Write an entry as the child of the last one."""
        link = LogEntryIds(os.urandom(8).hex(), self._last_entry_id)
        self._last_entry_id = link.entry_id
        is_checkpoint = isinstance(entry, CompactionCheckpoint)
        prompt = self.prompt_state if is_checkpoint or not self._prompt_is_logged else None
        touched = self.touched if is_checkpoint or not self._touched_is_logged else None
        known = self.known_changes if is_checkpoint else self._unlogged_changes
        self._prompt_is_logged = self._touched_is_logged = True
        self._unlogged_changes = {}
        self._journal.append(encode_entry(entry, link, prompt, touched, known))
        self._report()

    def keep_prompt_state(self, state: PromptState) -> None:
        """Have the next entry, and each checkpoint, carry what the system prompt is made from."""
        if state != self.prompt_state:
            self.prompt_state, self._prompt_is_logged = state, False

    def keep_touched(self, touched: TouchedPaths) -> None:
        """Have the next entry, and each checkpoint, carry what has brought in instruction files."""
        if touched != self.touched:
            self.touched, self._touched_is_logged = touched, False

    def keep_known_changes(self, updates: Mapping[str, bool]) -> None:
        """Update `known_changes`, and have the next entry, and each checkpoint, carry that."""
        self._unlogged_changes |= updates
        known = [*(self.known_changes | self._unlogged_changes).items()]
        self.known_changes = dict(known[-_MAX_KNOWN_CHANGES:])

    def checkpoint(self, messages: list[Message], capsule: CompactionCapsule | None) -> None:
        """Write the whole window, so that resuming reads nothing before it."""
        self.append(CompactionCheckpoint(messages, capsule, served_by=self.served_by))

    def lines(self) -> Iterator[bytes]:
        """The lines of every branch."""
        return self._journal.lines()

    def entries(self) -> Iterator[Entry | None]:
        """The entries of the current branch, and None for each line that cannot be read."""
        return history_entries(self.lines)

    def messages(self) -> Iterator[Message]:
        """Every message of the current branch, as it was first written."""
        return (entry for entry in self.entries() if isinstance(entry, Message))

    def archive(self) -> Iterator[tuple[int, Message]]:
        """The current branch's messages before its last compaction, each with its line's number."""
        held: list[tuple[int, bytes]] = []
        for number, _, line in history_lines(self.lines):
            if not line.startswith(CHECKPOINT_START):
                held.append((number, line))
                continue
            for earlier, data in held:
                if isinstance(entry := decode_entry(data), Message):
                    yield earlier, entry
            held.clear()

    def lines_from_end(self) -> Iterator[bytes]:
        """The log's lines from the last to the first. A saved log has them after `close` too."""
        from soba.store.last_run import file_lines_from_end

        if self.path.exists() and not self._journal.failure:
            return file_lines_from_end(self.path)
        return reversed(list(self._journal.lines()))

    def end_run(self, entry: RunEndLogEntry) -> None:
        """Log a run's result, and wait until the disk has it."""
        self.served_by = update_served_by(entry, self.served_by)
        if entry.result.changed:
            self.keep_known_changes({entry.run_id: True})
        self.append(entry)
        self._sync()

    def rewind(
        self, state: LogState, before_run: str, known: Mapping[str, bool], note: Message | None
    ) -> None:
        """Continue from an earlier `state` of the branch, with these `known_changes` and `note`."""
        self._restore(state)
        self.keep_known_changes(known)
        self.conversation = self.conversation.rewound(
            state.messages, state.capsule, compacted=state.compacted
        )
        messages, rewind = self.conversation.messages, Rewind(before_run, state.compacted)
        self.append(CompactionCheckpoint(messages, state.capsule, self.served_by, rewind))
        if state.thread:  # which has gone on to hold the abandoned turns
            self.conversation.keep_thread(DETACHED_THREAD)
        if note:
            self.conversation.add(note)
        self._sync()

    def start_as_fork_of(self, original: "SessionLog") -> None:
        """Fill a new log with a copy of `original`."""
        from soba.store.forks import forked_lines

        state = LogState()
        for line in numbered(forked_lines(original.lines(), self.id)):
            self._journal.append(msgspec.Raw(line.data))
            state.read(line)
        self.has_begun = original.has_begun
        self._continue_from(state)

    def close(self) -> None:
        """Close the log's file."""
        self._journal.close()

    def _sync(self) -> None:
        self._journal.flush(sync=True)
        self._report()

    def _report(self) -> None:
        if (failure := self._journal.failure) and not self._warned:
            self._warned = True
            self._warn(
                "storage",
                f"Cannot save the session in {self._journal.path}: {failure.strerror}. "
                "The run continues, and what is missing is saved as soon as it can be.",
            )

    def _warn(self, code: str, message: str) -> None:
        self._notify(Notice(code=code, message=message, level="warning"))
