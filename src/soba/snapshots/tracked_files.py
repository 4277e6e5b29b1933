"""Taking a first snapshot's files from the user's repository, in place of reading and copying them.

Git's index gives each tracked file's hash, and the size and times that the file had when it had
that content. A file that still has them need not be read.
"""

import os
import re
import stat
import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from soba.snapshots.git_index import GitIndex, read_indexes
from soba.snapshots.object_store import ObjectStore
from soba.snapshots.snapshot import MAX_FILE_BYTES, Entry, Listings, folders_above
from soba.system.git import git_folder

# The times, device, inode, mode, owner, group and size that precede an index entry's hash.
_ENTRY = struct.Struct(">4I4x5I")
_SHA1_BYTES = 20
_UNKNOWN = Entry(0, 0, -1, -1)
_MAX_ATTRIBUTES_BYTES = 1 << 20
_MAX_LFS_POINTER_BYTES = 1024


def tracked_listings(work_tree: Path, workspace: Path, objects: ObjectStore) -> Listings:
    """List the files that a repository tracks inside the workspace, and link their objects.

    An entry has a hash only if that object is now in `objects`, and a stamp only if the object is
    known to hold the file's exact bytes.
    """
    # The repository is either around the workspace or inside it.
    around = workspace.is_relative_to(work_tree)
    strip = _prefix(workspace.relative_to(work_tree)) if around else ""
    add = "" if around else _prefix(work_tree.relative_to(workspace))
    listings: Listings = {}
    for index in read_indexes(git_folder(work_tree) / "index"):
        names = os.fsdecode(b"\0".join(index.names)).split("\0") if index.names else []
        wanted: Sequence[int] = range(len(names))
        if strip:
            wanted = [number for number in wanted if names[number].startswith(strip)]
        if index.hash_size == _SHA1_BYTES:
            entries = _link_entries(work_tree, index, names, wanted, objects)
        else:
            entries = [_UNKNOWN] * len(wanted)
        last_folder, listing = None, {}
        if strip or add:
            names = [add + names[number][len(strip) :] for number in wanted]
        for path, entry in zip(names, entries, strict=True):
            folder, _, name = path.rpartition("/")
            if folder != last_folder:
                last_folder, listing = folder, listings.setdefault(folder, {})
            listing[name] = entry
    for path in folders_above(f"{folder}/" for folder in listings):
        folder, _, name = path.rpartition("/")
        listings.setdefault(folder, {})[name] = _UNKNOWN
    return listings


def _prefix(path: Path) -> str:
    return "".join(f"{part}/" for part in path.parts)


def _link_entries(
    work_tree: Path, index: GitIndex, names: list[str], wanted: Sequence[int], objects: ObjectStore
) -> list[Entry]:
    data, offsets = index.data, [index.offsets[number] for number in wanted]
    blobs = [data[at + _ENTRY.size : at + _ENTRY.size + _SHA1_BYTES] for at in offsets]
    source = git_folder(work_tree, common=True) / "objects"
    sizes = objects.link_from(source, blobs)
    filtered_below = _size_limit_of_filters(work_tree, names)
    entries = []
    for offset, blob, stored_size in zip(offsets, blobs, sizes, strict=True):
        fields = _ENTRY.unpack_from(data, offset)
        changed, changed_ns, written, written_ns, inode, mode, owner, group, size = fields
        written = written * 10**9 + written_ns
        # The sizes differ if git converts the file, as it may do with line endings.
        if stored_size != size or size > MAX_FILE_BYTES:
            entries.append(_UNKNOWN)
        # A file that is as new as the index may have changed again within the clock's tick.
        elif size < filtered_below or written >= index.written_ns or mode == stat.S_IFLNK:
            entries.append(Entry(0, mode, owner, group, blob))
        else:
            stamp = hash((changed * 10**9 + changed_ns, written, size, inode))
            entries.append(Entry(stamp, mode, owner, group, blob))
    return entries


def _size_limit_of_filters(work_tree: Path, names: list[str]) -> int:
    """The size below which a filter may have given a file's object other bytes of equal size."""
    config = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))
    files = [git_folder(work_tree, common=True) / "info/attributes", config / "git/attributes"]
    files += (work_tree / n for n in (".gitattributes", *names) if n.endswith(".gitattributes"))
    filters = set()
    for path in files:
        with suppress(OSError):
            if path.is_file():
                with path.open("rb") as file:
                    text = file.read(_MAX_ATTRIBUTES_BYTES)
                filters.update(re.findall(rb"(?:filter|working-tree-encoding)=(\S+)", text))
    if filters - {b"lfs"}:
        return MAX_FILE_BYTES + 1
    return _MAX_LFS_POINTER_BYTES if filters else 0
