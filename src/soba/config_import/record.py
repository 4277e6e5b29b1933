"""`imports.json`: what earlier imports added, so that it can be told from the user's own edits.

It holds hashes, as an entry or its name may contain a secret.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from soba.config.home import HomePaths
from soba.config_import.home_files import SkillFolder
from soba.core.errors import ConfigError
from soba.system.files import make_private_dir, replace_file

VERSION = 1

RecordKey = tuple[str, str, str]


class ImportRecordEntry(Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel"):
    """One item that an import added."""

    folder: str = ""
    """Its entry of `workspaces`, if it is not for every folder."""
    target: str
    name: str
    """The hash of its name."""
    source: str
    from_repository: bool = False
    value: str = ""
    """The hash of what was written."""
    next_value: str = ""
    """The hash of what an unfinished import was about to write."""

    @property
    def key(self) -> RecordKey:
        """What identifies it in the record."""
        return self.folder, self.target, self.name


class _Version(Struct):
    version: int


class _RecordFile(_Version):
    items: list[ImportRecordEntry]


def record_file(home: HomePaths) -> Path:
    """Where the record is."""
    return home.state / "imports.json"


def read_record(home: HomePaths) -> dict[RecordKey, ImportRecordEntry]:
    """Read the record, which is empty before the first import. Raises ConfigError."""
    path = record_file(home)
    try:
        data = path.read_bytes()
        if msgspec.json.decode(data, type=_Version).version != VERSION:
            raise ConfigError(f"{path} was written by a newer Soba. Update Soba.")
        return {item.key: item for item in msgspec.json.decode(data, type=_RecordFile).items}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"Cannot read {path}: {error}. If you delete it, what was imported counts as your own."
        ) from None


def write_record(home: HomePaths, items: dict[RecordKey, ImportRecordEntry]) -> None:
    """Replace the record. The caller holds the lock on the user's settings. Raises OSError."""
    make_private_dir(home.state)
    content = msgspec.json.encode(_RecordFile(VERSION, list(items.values())))
    replace_file(record_file(home), msgspec.json.format(content) + b"\n")


def digest(value: Any) -> str:
    """Hash a name or a value. For a skill, this reads its files."""
    if isinstance(value, SkillFolder):
        return value.digest()[:32]
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()[:32]
