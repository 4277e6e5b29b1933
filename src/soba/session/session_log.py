"""A session's log as the session uses it: begun with the first run, and never fatal to one."""

from collections.abc import Callable, Iterator

from soba.config.loader import Config
from soba.core.capsule import Capsule
from soba.core.errors import ConfigError
from soba.core.events import Emit, Notice
from soba.core.messages import AgentThread, Message, ToolEffect, ToolMessage
from soba.engine.conversation import Conversation
from soba.store import sessions
from soba.store.journal import Journal
from soba.store.log_entries import Checkpoint, Entry, RunBegan, RunEnded, ServedBy, served_after
from soba.system.files import find_by_id


class SessionLog:
    def __init__(
        self, config: Config, resume: str | None, save: bool, notify: Emit, name: str | None
    ) -> None:
        self._workspace = config.workspace
        self._notify = notify
        self._begun = resume is not None
        self._warned = False
        self.compacted = False
        self.served_by: ServedBy | None = None
        self.thread: AgentThread | None = None
        """The agent's session that holds the history since the last checkpoint, if one does."""
        self.on_effect: Callable[[ToolEffect], None] = lambda effect: None
        if resume is None:
            self.id = name or sessions.new_id()
            # Even a session that is not saved needs a log, for `recall`.
            self._journal = Journal(config.session_folder / f"{self.id}.jsonl", keep=save)
            self.conversation = Conversation([], None, self)
        elif save:
            self._resume(sessions.resume(find_by_id(config.session_folder, resume)))
        else:
            raise ConfigError(
                "A session that goes on is always saved. Drop one of the two options."
            )

    def _resume(self, resumed: sessions.ResumedSession) -> None:
        self._journal, path = resumed.journal, resumed.journal.path
        self.id = path.stem
        self.served_by, self.thread = resumed.served_by, resumed.thread
        self.compacted = resumed.checkpoint is not None
        start = resumed.checkpoint or Checkpoint([])
        self.conversation = Conversation([*start.messages, *resumed.messages], start.capsule, self)
        if resumed.damaged:
            lines = "1 line" if resumed.damaged == 1 else f"{resumed.damaged} lines"
            self._warn("damaged_log", f"Skipped {lines} that cannot be read in {path}.")
        if resumed.header and (began := resumed.header.workspace) != str(self._workspace):
            self._warn(
                "workspace", f"This session began in {began}, and is now in {self._workspace}."
            )

    def begin(self, prompt: str, entry: RunBegan) -> None:
        self._warned = False
        self.served_by = served_after(entry, self.served_by)
        if not self._begun:
            self._begun = True
            self.append(sessions.header_for(self.id, self._workspace, prompt))
        self.append(entry)

    def append(self, entry: Entry) -> None:
        self._journal.append(entry)
        self._report()
        if isinstance(entry, ToolMessage) and entry.effect:
            self.on_effect(entry.effect)

    def checkpoint(self, messages: list[Message], capsule: Capsule | None) -> None:
        self.compacted, self.thread = True, None
        self.append(Checkpoint(messages, capsule, served_by=self.served_by))

    def keep_thread(self, thread: AgentThread) -> None:
        self.thread = thread
        self.append(thread)

    def archive(self) -> Iterator[tuple[int, Message]]:
        """The messages before the last checkpoint, each with its line's number."""
        held: list[tuple[int, bytes]] = []
        for number, line in enumerate(self._journal.lines(), 1):
            if not line.startswith(sessions.CHECKPOINT_START):
                held.append((number, line))
                continue
            for earlier, data in held:
                if isinstance(entry := sessions.decoded(data), Message):
                    yield earlier, entry
            held.clear()

    def end(self, entry: RunEnded) -> None:
        self.served_by = served_after(entry, self.served_by)
        self._journal.append(entry)
        self._journal.flush(sync=True)
        self._report()

    def close(self) -> None:
        self._journal.close()

    def _report(self) -> None:
        if (failure := self._journal.failure) and not self._warned:
            self._warned = True
            self._warn(
                "storage",
                f"Cannot save the session in {self._journal.path}: {failure.strerror}. "
                "The run goes on, and what is missing is saved as soon as it can be.",
            )

    def _warn(self, code: str, message: str) -> None:
        self._notify(Notice(code=code, message=message, level="warning"))
