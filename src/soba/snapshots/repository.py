"""The folder in Soba's home that holds one workspace's snapshots, and its lock."""

import asyncio
import contextlib
import fcntl
import hashlib
import os
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from soba.config.loader import Config
from soba.core.errors import StorageError
from soba.sandbox.workspace import Workspace, credential_paths
from soba.snapshots.git_index import GitIndexReader
from soba.snapshots.object_store import ObjectStore
from soba.snapshots.private_git import PrivateGit
from soba.snapshots.scanner import Progress, WorkspaceScanner
from soba.snapshots.snapshot import (
    Listings,
    Snapshot,
    decode_listings,
    differs_beyond_new_stamps,
    encode_listings,
    identity_stamp,
    lstat,
)
from soba.system.files import link_or_copy, make_private_dir, replace_file
from soba.system.programs import trusted_program

if TYPE_CHECKING:
    from soba.sandbox.private_files import PrivateFiles

_T = TypeVar("_T")


class SnapshotRepository:
    """Takes and stores one workspace's snapshots, apart from the user's own git repository.

    Call its methods only while holding its lock. Failures raise StorageError.
    """

    def __init__(
        self,
        snapshots: Path,
        workspace: Path,
        git: str,
        hidden: Sequence[Path],
        private_files: "PrivateFiles | None" = None,
    ) -> None:
        self.workspace = workspace
        self.folder = snapshots / hashlib.sha256(os.fsencode(workspace)).hexdigest()[:16]
        self.git = PrivateGit(git, self.folder / "git", workspace)
        self.objects = ObjectStore(self.git)
        self.progress = Progress()
        """That of the latest work that was given to `in_thread`."""
        self._hidden = {str(p.relative_to(workspace)) for p in hidden if workspace in p.parents}
        self._private_files = private_files
        self._user_indexes = GitIndexReader(workspace)
        self._latest_file = self.folder / "latest"
        self._latest: tuple[int, Listings] | None = None
        """The `identity_stamp` of the file of the latest listings, and what it holds."""

    @contextlib.asynccontextmanager
    async def lock(self) -> AsyncIterator[None]:
        """Lock the repository against other sessions in this workspace, creating it if need be."""
        try:
            make_private_dir(self.folder)
            with (self.folder / "lock").open("w") as lock:
                while not try_lock(lock.fileno()):
                    await asyncio.sleep(0.02)
                try:
                    yield
                finally:
                    added, self.objects.added_bytes = self.objects.added_bytes, 0
                    self.count_growth(added)
        except OSError as error:
            place = error.filename or self.folder
            raise StorageError(f"Cannot use {place}: {error.strerror or error}.") from error

    async def snapshot(self, covered: Collection[str] = ()) -> Snapshot:
        """Call `snapshot_workspace` in a thread."""
        return await self.in_thread(lambda: self.snapshot_workspace(covered=covered))

    def snapshot_workspace(
        self, hidden: Iterable[str] = (), covered: Collection[str] = (), *, new_files: bool = True
    ) -> Snapshot:
        """Store the workspace as it is now, leaving out the `hidden` paths too. Use `in_thread`.

        The `covered` files are stored even if they are ignored. Without `new_files`, only the
        files that are stored already are updated.
        """
        scanner = self._scanner(hidden, self.progress)
        with self.objects.transaction():
            previous = self.latest_listings()
            snapshot = scanner.scan_workspace(
                previous, self.git, self._user_indexes, covered, new_files=new_files
            )
            # A command's last writes get their stamps only at the next snapshot. Saved without
            # them, they cost another process one more read, which is less than a rewrite costs.
            if previous is None or differs_beyond_new_stamps(previous, snapshot):
                replace_file(self._latest_file, encode_listings(snapshot.listings), sync=False)
            self._latest = self._latest_stamp(), snapshot.listings
            return snapshot

    def relative_path(self, path: str) -> str | None:
        """Return a resolved path relative to the workspace, or None if no snapshot may hold it."""
        if self.workspace not in Path(path).parents:
            return None
        relative = Path(path).relative_to(self.workspace)
        hidden = self._hidden.intersection(map(str, (relative, *relative.parents)))
        return None if hidden or ".git" in relative.parts else str(relative)

    def snapshot_files(self, paths: Collection[str]) -> Snapshot:
        """Store only these files, at a cost that does not depend on the rest of the workspace."""
        scanner = self._scanner((), Progress())
        with self.objects.transaction():
            return scanner.scan_files(paths)

    async def in_thread(self, work: Callable[[], _T]) -> _T:
        """Do blocking work in a thread. If cancelled, still wait for it, as it needs the lock."""
        self.progress = Progress()
        future = asyncio.get_running_loop().run_in_executor(None, work)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            self.progress.cancelled.set()
            while not future.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([future])
            future.exception()
            raise

    def latest_listings(self) -> Listings | None:
        """The listings of the latest whole snapshot by any session, or None if there is none."""
        if self._latest and self._latest[0] == self._latest_stamp():
            return self._latest[1]
        return read_listings(self._latest_file)

    def save_listings(self, snapshot: Snapshot, path: Path) -> None:
        """Keep a snapshot's listings in a file of their own, for `read_listings`."""
        make_private_dir(path.parent)
        path.unlink(missing_ok=True)
        if self._latest and self._latest[1] is snapshot.listings is self.latest_listings():
            link_or_copy(self._latest_file, path)
        else:
            path.write_bytes(encode_listings(snapshot.listings))

    def growth(self) -> int:
        """The bytes that have been stored since `reset_growth`."""
        with contextlib.suppress(OSError, ValueError):
            return int((self.folder / "growth").read_text())
        return 0

    def count_growth(self, size: int) -> None:
        """Add to the count of stored bytes, which decides when to prune."""
        if size:
            with contextlib.suppress(OSError):
                total = self.growth() + size
                (self.folder / "growth").write_text(str(total))

    def reset_growth(self) -> None:
        """Start counting stored bytes from zero."""
        (self.folder / "growth").unlink(missing_ok=True)

    def _latest_stamp(self) -> int:
        status = lstat(self._latest_file)
        return identity_stamp(self._latest_file, status) if status else 0

    def _scanner(self, hidden: Iterable[str], progress: Progress) -> WorkspaceScanner:
        hidden = {*self._hidden, *hidden}
        return WorkspaceScanner(self.workspace, self.objects, hidden, progress, self._private_files)


def snapshot_repository(config: Config, workspace: Workspace | None = None) -> SnapshotRepository:
    """The workspace's snapshot repository. Raises StorageError if git is not installed."""
    git = trusted_program("git", workspace.folders if workspace else [config.workspace])
    if not git:
        raise StorageError("git is not installed.")
    # A run's own hidden paths are saved with its snapshot, and are added to these.
    own = (config.home.state, config.home.config)
    hidden = workspace.hidden if workspace else (*credential_paths(), *own)
    private_files = workspace.private_files if workspace else None
    return SnapshotRepository(config.home.snapshots, config.workspace, git, hidden, private_files)


def read_listings(path: Path) -> Listings | None:
    """Read a file of listings, or return None if it is missing or damaged."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        return decode_listings(path.read_bytes())
    return None


def try_lock(descriptor: int) -> bool:
    """Take an exclusive lock on an open file if it is free, and return whether it was."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
