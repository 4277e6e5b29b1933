"""Reading the other agents' files, and never their sign-in files or what a repository links to."""

import os
import re
import stat
from collections.abc import Callable, ValuesView
from pathlib import Path
from typing import Any

from soba.config.files import MAX_BYTES, parse_json_object
from soba.config_import.findings import Findings, Origin
from soba.config_import.locations import claude_home, claude_state_file, codex_home
from soba.core.errors import ConfigError
from soba.sandbox.path_matcher import root_matcher
from soba.sandbox.workspace import credential_paths
from soba.system.files import resolve_path
from soba.system.git import folders_up_to_root

_SIGN_IN_NAMES = (".credentials.json", "auth.json", ".env", ".claude.json")
_MAX_KEY_PARTS = 1000
_MAX_DEPTH = 32


class SourceFiles:
    """Opens files under the rules for their owner, and reports each fault to `findings`."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        config = findings.config
        self._top = folders_up_to_root(config.workspace)[-1]
        homes = (claude_home(), codex_home(), resolve_path("~/.claude"), resolve_path("~/.codex"))
        self._agent_homes = set(map(resolve_path, homes))
        sign_in = {resolve_path(home / name) for home in homes for name in _SIGN_IN_NAMES}
        own = (config.home.config, config.home.state)
        self._closed = {*sign_in, *credential_paths(), *map(resolve_path, own)}
        self._private = root_matcher(config.settings.deny_paths, [config.workspace, self._top])

    def json(self, origin: Origin) -> dict[str, Any]:
        """The object in a JSON file, which is empty if the file is missing or faulty."""
        return self.parse(origin, lambda data: _checked(parse_json_object(data, "It"))) or {}

    def toml(self, origin: Origin) -> dict[str, Any]:
        """The table in a TOML file, which is empty if the file is missing or faulty."""
        return self.parse(origin, _parse_toml) or {}

    def parse(
        self,
        origin: Origin,
        parser: Callable[[bytes], Any],
        target: str = "",
        max_bytes: int = MAX_BYTES,
    ) -> Any:
        """Give a file's bytes to `parser`. The result is None if the file is missing or faulty."""
        if not os.path.lexists(origin.path):
            return None
        self._findings.read.add(origin.path)
        try:
            return parser(read_regular_file(self.resolve(origin), max_bytes))
        except OSError as error:
            reason = f"It cannot be read: {error.strerror}."
        except UnicodeError:
            reason = "It is not UTF-8 text. Save it as UTF-8."
        except (ConfigError, ValueError) as error:
            reason = f"{str(error).removeprefix('It: ').rstrip('.')}."
        except (RecursionError, MemoryError):
            reason = "It is nested too deeply."
        self._findings.fail(origin, "", reason[:1].upper() + reason[1:], target)
        return None

    def names(self, origin: Origin, target: str = "") -> list[str]:
        """The sorted names in a folder, except hidden ones. A missing or faulty one has none."""
        try:
            found = os.listdir(self.resolve(origin)) if os.path.lexists(origin.path) else []
        except (OSError, ConfigError) as error:
            reason = f"It cannot be listed: {error.strerror}." if isinstance(error, OSError) else ""
            self._findings.fail(origin, "", reason or str(error), target)
            return []
        visible = sorted(name for name in found if not name.startswith("."))
        return self._findings.array(origin, "", visible, target)

    def resolve(self, origin: Origin) -> Path:
        """Follow a path's links. Raises ConfigError if it may not be read from where they lead."""
        target = resolve_path(origin.path)
        if origin.is_repository and not target.is_relative_to(self._top):
            raise ConfigError("It links to a place outside the repository.")
        if origin.path != claude_state_file() and self._is_closed(target, origin):
            raise ConfigError("It leads to a place that may hold credentials.")
        if self._is_private(origin.path) or self._is_private(target):
            raise ConfigError("Your `denyPaths` makes it private.")
        return target

    def _is_private(self, path: Path) -> bool:
        """Whether `denyPaths` names a path. Unlike `PrivateFiles`, this walks no folders."""
        matcher = self._private
        for depth, name in enumerate(path.parts[1:], 2):
            if matcher.matches_none:
                break
            if matcher.matches(name, is_folder=depth < len(path.parts) or os.path.isdir(path)):
                return True
            matcher = matcher.enter(name)
        return False

    def _is_closed(self, target: Path, origin: Origin) -> bool:
        """Whether the nearest closed path at or above `target` is nearer than any open folder."""
        opened = {self._top} if origin.is_repository else self._agent_homes
        for path in (target, *target.parents):
            if path in opened:
                return False
            if path in self._closed:
                return True
        return False


def read_regular_file(path: Path, max_bytes: int = MAX_BYTES) -> bytes:
    """Read a resolved path. Raises OSError, or ConfigError if it is too large or no plain file."""
    # Merely opening a device can have an effect, and opening a FIFO can block.
    if not stat.S_ISREG(os.lstat(path).st_mode):
        raise ConfigError("It is not a regular file.")
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        if (size := os.fstat(file.fileno()).st_size) > max_bytes:
            raise ConfigError(f"It is over {max_bytes >> 20} MiB, the limit.")
        return file.read(size) or b""


def decode_text(data: bytes) -> str:
    """Decode UTF-8, dropping a byte order mark and the CR of each CRLF. Raises UnicodeError."""
    if b"\0" in data:
        raise UnicodeError
    return data.decode("utf-8-sig").replace("\r\n", "\n")


def _checked(content: dict[str, Any]) -> dict[str, Any]:
    """Return a file's content, unless Python could not even print it. Raises ConfigError."""
    level: list[Any] = [content]
    for _ in range(_MAX_DEPTH):
        if any(isinstance(value, int) and value.bit_length() > 64 for value in level):
            raise ConfigError("It has a number that is too large.")
        inner = (value.values() if isinstance(value, dict) else value for value in level)
        level = [one for values in inner if isinstance(values, list | ValuesView) for one in values]
    if level:
        raise ConfigError("It is nested too deeply.")
    return content


def _parse_toml(data: bytes) -> dict[str, Any]:
    import tomllib

    text = decode_text(data)
    # tomllib's time and memory grow with the square of a dotted key's length.
    if re.search(rf"(?m)^(?:[^.\n]*+\.){{{_MAX_KEY_PARTS}}}", text):
        raise ConfigError(f"It has a line with {_MAX_KEY_PARTS:,} dots or more, the limit.")
    try:
        return _checked(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"It is not valid TOML: {error}.") from None
