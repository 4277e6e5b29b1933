"""Reading and editing the JSON files that hold settings and credentials."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from soba.core.errors import ConfigError, StorageError
from soba.system.files import make_private_dir, replace_file

MAX_BYTES = 1 << 20


def read_json_object(path: Path) -> dict[str, Any] | None:
    """Read the JSON object in `path`, or None if there is no such file. A blank file is `{}`."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is over 1 MiB, the limit for a configuration file.")
    return parse_json_object(data, path)


def parse_json_object(data: bytes, path: Path | str) -> dict[str, Any]:
    """Parse the content of the file `path`, or raise a ConfigError that says what is wrong."""
    try:
        value = json.loads(
            data, object_pairs_hook=_reject_conflicting_keys, parse_float=_parse_number
        )
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            return {}
        raise ConfigError(
            f"{path}: line {error.lineno}, column {error.colno}: {error.msg}. "
            "JSON needs double quotes, and allows neither comments nor a comma after the last item."
        ) from error
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"{path} is not UTF-8 at byte {error.start}. Save it as UTF-8."
        ) from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: {error}.") from error
    if not isinstance(value, dict):
        raise ConfigError(f"{path} must hold one JSON object, in braces.")
    return value


def _parse_number(text: str) -> float:
    """Parse a JSON float, giving an int for whole numbers such as 12.0, as JSON Schema does."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _reject_conflicting_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"`{key}` is given twice, with different values. Remove one")
        found[key] = value
    return found


@contextlib.contextmanager
def edit_json_file(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a file's JSON object for editing, and save it if the block ends without an error.

    Other writers wait for the lock meanwhile. The file is replaced atomically, and only its owner
    can read it.
    """
    try:
        make_private_dir(path.parent)
        # The folder is locked, as the file itself is replaced.
        lock = os.open(path.parent, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            content = read_json_object(path) or {}
            yield content
            text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
            if len(text.encode(errors="backslashreplace")) > MAX_BYTES:
                raise ConfigError(f"{path} would be over 1 MiB, the limit. It is unchanged.")
            replace_file(path, text)
        finally:
            os.close(lock)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}. It is unchanged.") from error
