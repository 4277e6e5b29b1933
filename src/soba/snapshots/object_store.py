"""The content of the files in a workspace's snapshots, kept as git objects."""

import hashlib
import os
import shutil
import stat
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from soba.core.errors import StorageError
from soba.snapshots.private_git import PrivateGit
from soba.system.files import make_private_dir

_BLOCK_BYTES = 4096
_RESERVE_BYTES = 256 << 20
_OWN_PACK = "kept"
"""The start of the name of a pack that is not linked from a repository."""


def hash_blob(data: bytes) -> bytes:
    """The hash by which git knows a file with this content."""
    digest = hashlib.sha1(_header(data), usedforsecurity=False)
    digest.update(data)
    return digest.digest()


def _header(data: bytes) -> bytes:
    return b"blob %d\0" % len(data)


def disk_bytes(size: int) -> int:
    """The most space that a file of this size is likely to take."""
    return (size // _BLOCK_BYTES + 1) * _BLOCK_BYTES


class ObjectStore:
    """Stores file contents by hash: as copies, or as hard links to a repository's own objects.

    A hard link takes no space, and outlives both `git gc` and the deletion of the repository.
    """

    def __init__(self, git: PrivateGit) -> None:
        self._git = git
        self._folder = git.folder / "objects"
        self._packs = self._folder / "pack"
        self._added: list[str] = []
        self.added_bytes = 0
        """The space that `add` has used."""

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Delete whatever the block has added or linked, if it raises."""
        self._added, bytes_before = [], self.added_bytes
        try:
            yield
        except BaseException:
            for path in self._added:
                with suppress(OSError):
                    os.unlink(path)
                    os.rmdir(os.path.dirname(path))
            self.added_bytes = bytes_before
            raise
        finally:
            self._added = []

    def require_space(self, needed: int) -> None:
        """Raise StorageError unless `needed` bytes fit, and leave room for sessions and work."""
        free = shutil.disk_usage(self._git.folder.parent).free
        if needed + min(needed, _RESERVE_BYTES) > free:
            raise StorageError(
                f"A snapshot needs up to {needed / 2**20:,.1f} MiB, and would fill the disk that "
                f"holds {self._git.folder.parent.parent}, which has {free / 2**20:,.1f} MiB free."
            )

    def add(self, data: bytes, present: bytes = b"") -> bytes:
        """Store `data` and return its hash. `present` is a hash that is known to be stored."""
        blob = hash_blob(data)
        path = self._loose_path(blob)
        # An empty object is what a loss of power leaves.
        if blob == present or (os.path.exists(path) and os.path.getsize(path)):
            return blob
        if not os.path.isdir(folder := os.path.dirname(path)):
            make_private_dir(Path(folder))
        temporary = f"{folder}/incoming"
        self._added += temporary, path
        with open(temporary, "wb") as file:
            self.added_bytes += disk_bytes(file.write(zlib.compress(_header(data) + data, 1)))
        os.replace(temporary, path)
        return blob

    def read(self, blobs: Iterable[bytes]) -> Iterator[bytes]:
        """Yield the content for each hash. Raises StorageError for one that is lost or damaged."""
        with self._git.start("cat-file", "--batch") as git:
            assert git.stdin and git.stdout
            for blob in blobs:
                git.stdin.write(f"{blob.hex()}\n".encode())
                git.stdin.flush()
                fields = git.stdout.readline().split()
                data = git.stdout.read(int(fields[2]) + 1)[:-1] if len(fields) == 3 else b""
                if hash_blob(data) != blob:
                    raise StorageError(f"The stored copy {blob.hex()} is missing or damaged.")
                yield data

    def link_from(self, objects: Path, blobs: Sequence[bytes]) -> list[int]:
        """Hard-link a repository's packs, and those of its loose objects that are in `blobs`.

        Returns the size of each of `blobs` that is now stored, and -1 for any other, as when the
        repository is on another file system.
        """
        names = [blob.hex() for blob in blobs]
        with suppress(OSError):
            self.link_packs(objects)
            if loose := _list_loose(objects):
                for name in loose.intersection(names):
                    self._link(f"{objects}/{name[:2]}/{name[2:]}", name[:2], name[2:])
        query = "\n".join([*names, ""]).encode()
        with suppress(StorageError):
            command = ("cat-file", "--buffer", "--batch-check=%(objectsize)")
            lines = self._git.run(*command, stdin=query).splitlines()
            if len(lines) == len(names):
                return [int(line) if line.isdigit() else -1 for line in lines]
        return [-1] * len(names)

    def link_packs(self, objects: Path) -> None:
        """Hard-link each pack in a repository's object folder. Raises OSError if it cannot."""
        for pack in objects.glob("pack/pack-*.pack"):
            for path in (pack, pack.with_suffix(".idx")):
                self._link(str(path), "pack", path.name)

    def stored_bytes(self, blobs: Collection[bytes]) -> int:
        """The space that these objects take."""
        if not blobs:
            return 0
        query = "".join(f"{blob.hex()}\n" for blob in blobs).encode()
        lines = self._git.run("cat-file", "--batch-check=%(objectsize:disk)", stdin=query)
        return sum(disk_bytes(int(line)) for line in lines.splitlines() if line.isdigit())

    def abandoned_bytes(self) -> int:
        """The size of the linked packs that their repository has since deleted."""
        statuses = map(os.lstat, self._packs.glob("pack-*.pack"))
        return sum(status.st_size for status in statuses if status.st_nlink == 1)

    def prune(self, keep: Collection[bytes]) -> None:
        """Delete every object but these, except from the packs that a repository still shares."""
        wanted = {blob.hex() for blob in keep}
        loose = _list_loose(self._folder)
        for name in loose - wanted:
            os.unlink(f"{self._folder}/{name[:2]}/{name[2:]}")
        if not (packs := list(self._packs.glob("*.pack"))):
            return
        if unshared := [pack for pack in packs if pack.lstat().st_nlink == 1]:
            shared = [f"--keep-pack={pack.name}" for pack in packs if pack not in unshared]
            command = ("pack-objects", "-q", "--non-empty", "--window=0", *shared)
            names = "".join(f"{name}\n" for name in wanted - loose).encode()
            made = self._git.run(*command, str(self._packs / _OWN_PACK), stdin=names).decode()
            for pack in unshared:
                if pack.stem != f"{_OWN_PACK}-{made.strip()}":
                    for suffix in (".idx", ".rev", ".pack"):
                        pack.with_suffix(suffix).unlink(missing_ok=True)
        self._git.run("prune-packed", "-q")

    def _loose_path(self, blob: bytes) -> str:
        name = blob.hex()
        return f"{self._folder}/{name[:2]}/{name[2:]}"

    def _link(self, source: str, folder: str, name: str) -> None:
        target = f"{self._folder}/{folder}/{name}"
        with suppress(FileExistsError):
            if stat.S_ISREG(os.lstat(source).st_mode):
                if not os.path.isdir(f"{self._folder}/{folder}"):
                    make_private_dir(self._folder / folder)
                os.link(source, target)
                self._added.append(target)


def _list_loose(objects: Path) -> set[str]:
    """The names of the loose objects in an object folder, with those of half-written ones."""
    folders = objects.glob("[0-9a-f][0-9a-f]")
    return {folder.name + name for folder in folders for name in os.listdir(folder)}
