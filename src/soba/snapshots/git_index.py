"""Reading the user's git index to learn which paths are tracked, and with what content.

Git is not run for this, because a repository's configuration can name programs for it to run.
"""

import os
import struct
from bisect import bisect_left
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from soba.system.git import git_folder, repository_root


class GitIndex(Struct, frozen=True):
    """One index file, with the path of each entry and the place where the entry starts."""

    data: bytes
    hash_size: int
    names: list[bytes]
    offsets: list[int]
    written_ns: int


def read_indexes(path: Path) -> list[GitIndex]:
    """Read an index, after the shared half of it if it is split. A damaged one is left out."""
    with suppress(OSError, ValueError):
        if own := _read(path):
            halves = path.parent.glob("sharedindex.*")
            shared = [_read(half) for half in halves if bytes.fromhex(half.suffix[1:]) in own.data]
            return [*filter(None, shared), own]
    return []


class GitIndexReader:
    """Reads and caches the indexes of the git repositories in and around a workspace.

    An index is parsed again only once it has changed. A damaged one tracks nothing.
    """

    def __init__(self, workspace: Path) -> None:
        self._workspace = workspace
        self._parsed: dict[Path, tuple[object, list[bytes]]] = {}

    def filter_tracked(self, paths: Iterable[str]) -> set[str]:
        """Return the paths that their nearest repository tracks, or that hold a tracked file."""
        found = set()
        nearest: dict[str, tuple[bytes, list[bytes]]] = {}
        for path in paths:
            folder, _, name = path.rpartition("/")
            if folder not in nearest:
                nearest[folder] = self._nearest_index(self._workspace / folder)
            prefix, names = nearest[folder]
            wanted = prefix + os.fsencode(name) + b"/"
            at = bisect_left(names, wanted)
            if at < len(names) and names[at].startswith(wanted):
                found.add(path)
        return found

    def _nearest_index(self, folder: Path) -> tuple[bytes, list[bytes]]:
        """The folder's path in its repository, and that repository's paths, each with a slash."""
        if top := repository_root(folder):
            prefix = b"".join(os.fsencode(f"{part}/") for part in folder.relative_to(top).parts)
            with suppress(OSError, ValueError):
                return prefix, self._read_index(git_folder(top) / "index")
        return b"", []

    def _read_index(self, index: Path) -> list[bytes]:
        status = index.stat()
        identity = status.st_ino, status.st_mtime_ns, status.st_size
        if index not in self._parsed or self._parsed[index][0] != identity:
            names = (name + b"/" for part in read_indexes(index) for name in part.names)
            self._parsed[index] = identity, sorted(names)
        return self._parsed[index][1]


def _read(path: Path) -> GitIndex | None:
    written_ns = path.stat().st_mtime_ns
    data = path.read_bytes() if path.is_file() else b""
    for hash_size in (20, 32):  # only the configuration says which
        with suppress(ValueError, IndexError, struct.error):
            return GitIndex(data, hash_size, *_parse_entries(data, hash_size), written_ns)
    return None


def _parse_entries(data: bytes, hash_size: int) -> tuple[list[bytes], list[int]]:
    """List the paths and offsets in an index of version 2 to 4, as in gitformat-index(5)."""
    version, count = struct.unpack_from(">II", data, 4)
    names, offsets, name, start = [], [], b"", 12
    for _ in range(count):
        at = start + 40 + hash_size
        flags = data[at] << 8 | data[at + 1]
        at += 4 if flags & 0x4000 else 2
        kept = b""
        if version == 4:  # how much to cut from the previous name
            cut = data[at] & 127
            while data[at] & 128 and cut <= len(name):
                at += 1
                cut = (cut + 1) << 7 | data[at] & 127
            at += 1
            kept = name[: len(name) - cut]
        end = data.index(0, at)
        name = kept + data[at:end]
        if len(name) != flags & 0xFFF and not flags & 0xFFF == 0xFFF < len(name):
            raise ValueError("not an entry")
        names.append(name)
        offsets.append(start)
        start = end + 1 if version == 4 else start + ((end - start + 8) & ~7)
    return names, offsets
