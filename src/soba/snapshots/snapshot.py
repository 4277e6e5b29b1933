"""A snapshot: the state of each file and folder in a workspace at one moment."""

import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

import msgspec
from msgspec import Struct

from soba.system.files import birth_time_ns

MAX_FILE_BYTES = 16 << 20
ROOT = "."
"""The name under which the top folder lists itself."""
INODE_MASK = 0xFFFFFFFF
"""As much of an inode number as git's index holds."""
_UNSTORED = "unstored"
_CLOCK_SLACK_SECONDS = 0.02

Omission = Literal["", "ignored", "large", "unreadable", "changing", "repository"]
"""Why a snapshot does not hold the content of a file or folder. `repository` is for a `.git`."""

FileVersion = str | None
"""A file's git mode and hash with a space between, or None where there is no file.

If its content was not stored, it is the word `unstored` and the file's `identity_stamp`.
"""

Attributes = tuple[int, int, int]
"""Permission bits, owner and group."""
UNKNOWN_ATTRIBUTES: Attributes = (-1, -1, -1)


class Entry(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """One file, link or folder in a snapshot."""

    stamp: int
    """The `change_stamp` of a stored file, or 0 to read it again. Else its identity."""
    mode: int
    owner: int
    """It is -1 if the owner and the permission bits are unknown."""
    group: int
    blob: bytes = b""
    """The git hash of a stored file's content."""
    omitted: Omission = ""

    @classmethod
    def for_folder(cls, status: os.stat_result) -> "Entry":
        """Describe a folder that is listed. Its stamp is its inode number."""
        return cls(status.st_ino, status.st_mode, status.st_uid, status.st_gid)

    @property
    def is_folder(self) -> bool:
        """Whether it is a folder, listed or not."""
        return stat.S_ISDIR(self.mode)

    @property
    def attributes(self) -> Attributes:
        """Its permission bits, owner and group."""
        if self.owner < 0:
            return UNKNOWN_ATTRIBUTES
        return stat.S_IMODE(self.mode), self.owner, self.group

    @property
    def version(self) -> FileVersion:
        """Its version as a file, which is None for a folder that is listed."""
        if self.blob:
            return stored_version(self.mode, self.blob)
        return unstored_version(self.stamp) if self.omitted else None


Listings = dict[str, dict[str, Entry]]
"""The entries of each folder by name. A folder's key is its relative path, or "" for the top."""


class Snapshot(Struct, kw_only=True):
    """A workspace at one moment. The content of its files is in an `ObjectStore`."""

    time: float
    hidden: set[str] = set()
    """The paths that were not looked at, as they may hold credentials."""
    only: list[str] | None = None
    """The files that it is limited to, with their folders, or None for the whole workspace."""
    listings: Listings = {}
    recently_written: set[str] = set()
    """The files that had just been written, and had changed since the previous snapshot."""

    def get(self, path: str) -> Entry | None:
        """Return the entry at a relative path, if there is one."""
        folder, _, name = path.rpartition("/")
        return self.listings.get(folder, {}).get(name)

    def with_entries(self, entries: Mapping[str, Entry | None]) -> "Snapshot":
        """Return a copy in which these paths have these entries, or none."""
        listings = dict(self.listings)
        for path, entry in entries.items():
            folder, _, name = path.rpartition("/")
            listings[folder] = {n: e for n, e in listings.get(folder, {}).items() if n != name}
            if entry:
                listings[folder][name] = entry
        return msgspec.structs.replace(self, listings=listings)

    def blobs(self) -> set[bytes]:
        """The hash of each file that is stored."""
        return {e.blob for entries in self.listings.values() for e in entries.values() if e.blob}

    def omits_folder_of(self, path: str) -> bool:
        """Whether a folder above `path` was not listed, so that nothing is known of the path."""
        above = filter(None, map(self.get, folders_above([path])))
        return any(entry.omitted and entry.is_folder for entry in above)

    def precedes(self, file_time: float) -> bool:
        """Whether a file's time may be later than the snapshot.

        File systems stamp times from a clock that lags, and some only in steps of two seconds.
        """
        return file_time >= self.time - (2 if file_time.is_integer() else _CLOCK_SLACK_SECONDS)


def differing_paths(before: Snapshot, after: Snapshot) -> Iterator[str]:
    """Yield each path whose entry differs between two snapshots."""
    for folder in before.listings.keys() | after.listings.keys():
        old, new = before.listings.get(folder, {}), after.listings.get(folder, {})
        if old != new:
            for name in old.keys() | new.keys():
                if old.get(name) != new.get(name):
                    yield join(folder, name)


def differs_beyond_new_stamps(previous: Listings, after: Snapshot) -> bool:
    """Whether `after` differs by more than the stamps of files that were too new to have one."""
    before = Snapshot(time=0, listings=previous)
    for path in differing_paths(before, after):
        new = after.get(path)
        if not (new and new.blob and before.get(path) == msgspec.structs.replace(new, stamp=0)):
            return True
    return False


def encode_listings(listings: Listings) -> bytes:
    """Serialise listings as MessagePack. Names go in as bytes, as they need not be text."""
    return msgspec.msgpack.encode(
        [
            (os.fsencode("\0".join([folder, *entries])), list(entries.values()))
            for folder, entries in listings.items()
        ]
    )


def decode_listings(data: bytes) -> Listings:
    """Read what `encode_listings` wrote. Raises ValueError if it is damaged."""
    listings = {}
    for joined, entries in msgspec.msgpack.decode(data, type=list[tuple[bytes, list[Entry]]]):
        folder, *names = os.fsdecode(joined).split("\0")
        listings[folder] = dict(zip(names, entries, strict=True))
    return listings


def change_stamp(status: os.stat_result) -> int:
    """A number that changes with a file's content, mode, owner or place."""
    inode = status.st_ino & INODE_MASK
    return hash((status.st_ctime_ns, status.st_mtime_ns, status.st_size, inode))


def identity_stamp(path: str | os.PathLike[str], status: os.stat_result) -> int:
    """A number that survives a move, and changes if a file is written or a folder replaced."""
    if stat.S_ISDIR(status.st_mode):
        return hash((status.st_ino, birth_time_ns(path) or 0))  # inode numbers are used again
    return hash((status.st_ino, status.st_mtime_ns, status.st_size))


def attributes_of(status: os.stat_result) -> Attributes:
    """The permission bits, owner and group in a status."""
    return stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid


def stored_version(mode: int, blob: bytes) -> str:
    """The version of a file with this `st_mode` and this hash."""
    git_mode = "120000" if stat.S_ISLNK(mode) else "100755" if mode & 0o100 else "100644"
    return f"{git_mode} {blob.hex()}"


def unstored_version(stamp: int) -> str:
    """The version of a file whose content is not stored, from its `identity_stamp`."""
    return f"{_UNSTORED} {stamp}"


def is_unstored(version: FileVersion) -> bool:
    """Whether a version is of a file that exists, but whose content is not stored."""
    return version is not None and version.startswith(_UNSTORED)


def blob_of(version: FileVersion) -> bytes:
    """The hash in a stored version. It is empty for any other."""
    return b"" if not version or is_unstored(version) else bytes.fromhex(version[7:])


def lstat(path: str | os.PathLike[str]) -> os.stat_result | None:
    """Return a path's status without following a link, or None if it cannot be had."""
    try:
        return os.lstat(path)
    except OSError:
        return None


def join(folder: str, name: str) -> str:
    """The relative path of an entry in a folder's listing."""
    return f"{folder}/{name}" if folder else name


def folders_above(paths: Iterable[str]) -> set[str]:
    """Return every folder that holds one of these relative paths, at any depth."""
    found = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in found:
            found.add(path)
    return found
