"""What the user has typed before, kept across sessions."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
from prompt_toolkit.history import History

from soba.core.secrets import Secrets
from soba.core.text import replace_surrogates
from soba.system.files import make_private_dir, replace_file

_KEPT = 1000
_LONGEST = 20_000


class _Line(msgspec.Struct):
    version: int
    text: str


class SavedHistory(History):
    """It is only a convenience, so a file that cannot be read or written is done without."""

    def __init__(self, path: Path, secrets: Secrets) -> None:
        super().__init__()
        self._path, self._secrets = path, secrets

    def load_history_strings(self) -> Iterable[str]:
        lines: list[bytes] = []
        with suppress(OSError):
            lines = self._path.read_bytes().splitlines(keepends=True)
            if len(lines) > 2 * _KEPT:
                replace_file(self._path, b"".join(lines[-_KEPT:]).decode(errors="replace"))
        for line in reversed(lines[-_KEPT:]):
            with suppress(ValueError):
                yield msgspec.json.decode(line, type=_Line).text

    def store_string(self, string: str) -> None:
        if len(string) <= _LONGEST:
            line = _Line(1, replace_surrogates(self._secrets.scrub(string)))
            with suppress(OSError):
                make_private_dir(self._path.parent)
                self._path.touch(0o600)
                with self._path.open("ab") as file:
                    file.write(msgspec.json.encode(line) + b"\n")
