"""The history of the user's input, kept across sessions."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
from prompt_toolkit.history import History

from soba.core.secrets import Secrets
from soba.core.text import replace_surrogates
from soba.system.files import make_private_dir, replace_file

_MAX_ENTRIES = 1000
_MAX_ENTRY_CHARACTERS = 20_000


class _HistoryEntry(msgspec.Struct):
    version: int
    text: str


class PromptHistory(History):
    """The input history, stored as a file of JSON lines.

    It is only a convenience, so a failure to read or write the file is ignored.
    """

    def __init__(self, path: Path, secrets: Secrets) -> None:
        super().__init__()
        self._path, self._secrets = path, secrets

    def load_history_strings(self) -> Iterable[str]:
        """Yield the latest entries, newest first, and trim the file if it has grown too long."""
        lines: list[bytes] = []
        with suppress(OSError):
            lines = self._path.read_bytes().splitlines(keepends=True)
            if len(lines) > 2 * _MAX_ENTRIES:
                replace_file(self._path, b"".join(lines[-_MAX_ENTRIES:]).decode(errors="replace"))
        for line in reversed(lines[-_MAX_ENTRIES:]):
            with suppress(ValueError):
                yield msgspec.json.decode(line, type=_HistoryEntry).text

    def store_string(self, string: str) -> None:
        """Append an entry with its secrets masked. A very long entry is not saved."""
        if len(string) <= _MAX_ENTRY_CHARACTERS:
            line = _HistoryEntry(1, replace_surrogates(self._secrets.scrub(string)))
            with suppress(OSError):
                make_private_dir(self._path.parent)
                self._path.touch(0o600)
                with self._path.open("ab") as file:
                    file.write(msgspec.json.encode(line) + b"\n")
