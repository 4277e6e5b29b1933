"""Session logs: finding them, reading them and going on with them."""

import mmap
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import Struct

from soba.core.errors import SessionError
from soba.core.messages import Message, Thread
from soba.core.text import printable, well_formed
from soba.store.entries import (
    VERSION,
    Checkpoint,
    Entry,
    Header,
    RunBegan,
    RunEnded,
    ServedBy,
    served_after,
)
from soba.store.journal import Journal

CHECKPOINT_START = b'{"type":"checkpoint"'

_decode = msgspec.json.Decoder(Entry).decode
_LONGEST_HEADER = 1 << 16
_TITLE_LENGTH = 100


def new_id() -> str:
    return f"{time.strftime('%Y%m%d', time.gmtime())}-{os.urandom(4).hex()}"


def now(seconds: float | None = None) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def header_for(session_id: str, workspace: Path, prompt: str) -> Header:
    title = " ".join(printable(prompt[: 10 * _TITLE_LENGTH]).split())[:_TITLE_LENGTH]
    return Header(VERSION, session_id, well_formed(str(workspace)), now(), title)


def newest_first(folder: Path, suffix: str = ".jsonl") -> list[Path]:
    dated = []
    for path in folder.glob(f"*{suffix}"):
        with suppress(OSError):
            dated.append((path.stat().st_mtime_ns, path))
    return [path for _, path in sorted(dated, reverse=True)]


def read_header(path: Path) -> Header | None:
    with suppress(OSError, ValueError), path.open("rb") as file:
        return msgspec.json.decode(file.readline(_LONGEST_HEADER), type=Header)
    return None


class Summary(Struct, frozen=True):
    id: str
    workspace: str
    created: str
    updated: str
    title: str


def summaries(folder: Path, count: int | None, workspace: Path | None = None) -> list[Summary]:
    """The latest sessions, of all workspaces or of one."""
    found: list[Summary] = []
    for path in newest_first(folder):
        header = read_header(path) or Header(VERSION)
        if workspace is None or header.workspace == well_formed(str(workspace)):
            updated = now(path.stat().st_mtime)
            found.append(
                Summary(path.stem, header.workspace, header.created, updated, header.title)
            )
        if len(found) == count:
            break
    return found


def latest(folder: Path, workspace: Path) -> str:
    for summary in summaries(folder, 1, workspace):
        return summary.id
    raise SessionError(f"There is no session to continue in {workspace}.")


def find(folder: Path, wanted: str, kind: str = "session", suffix: str = ".jsonl") -> Path:
    """The log whose id is `wanted`, or the only one whose id or random part starts with it."""
    paths = sorted(folder.glob(f"*{suffix}")) if wanted else []
    matches = [path for path in paths if path.stem == wanted] or [
        path
        for path in paths
        if path.stem.startswith(wanted) or path.stem.partition("-")[2].startswith(wanted)
    ]
    if not matches:
        raise SessionError(f"There is no {kind} `{wanted}` in {folder}.")
    if len(matches) > 1:
        some = ", ".join(path.stem for path in matches[-5:])
        raise SessionError(f"`{wanted}` matches {len(matches)} {kind}s, such as {some}.")
    return matches[0]


def decoded(line: bytes) -> Entry | None:
    try:
        return _decode(line)
    except (ValueError, RecursionError):
        return None


def all_entries(path: Path) -> Iterator[Entry | None]:
    """Each entry, and None for each line that cannot be read."""
    _require_known_format(path)
    with path.open("rb") as file:
        yield from (decoded(line) for line in file if not line.isspace())


class Resumed(Struct, frozen=True):
    journal: Journal
    header: Header | None
    checkpoint: Checkpoint | None
    messages: list[Message]
    """Those since the checkpoint."""
    damaged: int
    """How many lines were skipped."""
    served_by: ServedBy | None
    thread: Thread | None
    """Set if the last run was an agent's."""


def hold(path: Path) -> Journal:
    """Take a session for this process, until the journal is closed."""
    journal = Journal(path)
    try:
        journal.open()
    except BlockingIOError:
        raise SessionError(f"The session {path.stem} is open in another process.") from None
    except OSError as error:
        raise SessionError(f"Cannot open {path}: {error.strerror}.") from error
    return journal


def resume(path: Path) -> Resumed:
    """Hold a session, and read it from its last checkpoint on."""
    header = _require_known_format(path)
    journal = hold(path)
    messages: list[Message] = []
    damaged, thread = 0, None
    with path.open("rb") as file:
        checkpoint = _seek_checkpoint(file)
        served_by = checkpoint.served_by if checkpoint else None
        for line in file:
            entry = decoded(line)
            damaged += entry is None and not line.isspace()
            if isinstance(entry, Message):
                messages.append(entry)
            elif isinstance(entry, Thread):
                thread = entry
            elif isinstance(entry, RunBegan | RunEnded):
                served_by = served_after(entry, served_by)
    return Resumed(journal, header, checkpoint, messages, damaged, served_by, thread)


def _require_known_format(path: Path) -> Header | None:
    header = read_header(path)
    if header and header.version > VERSION:
        raise SessionError(f"The session {path.stem} was written by a newer Soba. Update Soba.")
    return header


def _seek_checkpoint(file: BinaryIO) -> Checkpoint | None:
    """Read the last sound checkpoint, leaving the file just after it, or else at its start."""
    if end := os.fstat(file.fileno()).st_size:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            while (end := data.rfind(b"\n" + CHECKPOINT_START, 0, end)) >= 0:
                file.seek(end + 1)
                if isinstance(entry := decoded(file.readline()), Checkpoint):
                    return entry
    file.seek(0)
    return None
