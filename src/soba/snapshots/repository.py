"""Snapshots of a workspace, stored in a private git repository that is apart from the user's."""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import signal
import stat
import time
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO

from msgspec import Struct

from soba.core.errors import StorageError
from soba.snapshots.exclusions import exclude_patterns
from soba.snapshots.git_index import GitIndexReader
from soba.system.files import make_private_dir
from soba.system.process import signal_child, start_process

MAX_FILE_BYTES = 16 << 20
MAX_NEW_FILES = 150_000
MAX_NEW_BYTES = 2 << 30
_LISTING_SECONDS = 30
_LIST_MODIFIED = ("diff-files", "-z", "--name-only")

StoredVersion = str | None
"""A file's git mode and hash, with a space between, or None where there is no file."""

_CONFIG = """\
[core]
    repositoryformatversion = 0
    bare = false
    compression = 1
    fsync = none
    quotepath = false
    precomposeunicode = false
    protectNTFS = false
[gc]
    auto = 0
"""
# Bytes are kept as they are, whatever the workspace's own attributes ask for.
_ATTRIBUTES = "* -text -eol -filter -ident -working-tree-encoding !diff\n"


class WorkspaceTooLargeError(StorageError):
    """The workspace has too many files or bytes for a snapshot, or takes too long to list."""


class Snapshot(Struct, kw_only=True):
    """A workspace at one moment: a git tree of its stored files, and notes on the rest.

    The notes are enough to tell later which unstored paths were there already.
    """

    time: float
    tree: str = ""
    hidden: set[str] = set()
    """The paths that were not looked at, as they may hold credentials."""
    outside: dict[str, int | None] = {}
    """The `file_stamp` of each file that is not stored, and of each ignored folder."""
    skipped: set[str] = set()
    """The part of `outside` that is not ignored, but too large or unreadable."""
    folders: set[str] = set()
    """Folders that exist, including all that the tree lacks because they hold no stored file."""


class SnapshotRepository:
    """The private git repository that stores one workspace's snapshots.

    Call the methods that run git only while holding its lock. Failures raise StorageError.
    """

    def __init__(self, snapshots: Path, workspace: Path, git: str, hidden: Sequence[Path]) -> None:
        self.workspace = workspace
        self.folder = snapshots / hashlib.sha256(os.fsencode(workspace)).hexdigest()[:16]
        self._program = git
        self._hidden = {str(p.relative_to(workspace)) for p in hidden if workspace in p.parents}
        self._user_indexes = GitIndexReader(workspace)
        self._git_folder = self.folder / "git"
        self._lock: int | None = None
        self._initialized = False
        self._last: tuple[object, str] | None = None
        """The index's identity when the last snapshot was taken, and that snapshot."""

    @contextlib.asynccontextmanager
    async def lock(self) -> AsyncIterator[None]:
        """Lock the repository against other sessions in this workspace, creating it if need be."""
        try:
            make_private_dir(self.folder)
            with (self.folder / "lock").open("w") as lock:
                while not _try_lock(lock.fileno()):
                    await asyncio.sleep(0.02)
                self._lock = lock.fileno()
                self._initialize()
                # Git inherits the lock, so whichever git left these behind is dead.
                for stale in ("index.lock", "scratch.lock"):
                    (self._git_folder / stale).unlink(missing_ok=True)
                yield
        except OSError as error:
            place = error.filename or self.folder
            raise StorageError(f"Cannot use {place}: {error.strerror or error}.") from error
        finally:
            self._lock = None

    def mark_run_active(self) -> IO[str]:
        """Mark that a run is changing the workspace, until the returned file is closed.

        The repository must be locked.
        """
        mark = (self.folder / "working").open("w")
        fcntl.flock(mark, fcntl.LOCK_SH)
        return mark

    def has_active_run(self) -> bool:
        """Whether a run, in any process, has marked that it is changing the workspace."""
        with (self.folder / "working").open("w") as mark:
            return not _try_lock(mark.fileno())

    async def snapshot(self, hidden: Iterable[str] = (), *, new_files: bool = True) -> Snapshot:
        """Store the workspace as it is now, leaving out the `hidden` paths too.

        Without `new_files`, only the files that are stored already are updated.
        """
        result = Snapshot(time=time.time(), hidden={*self._hidden, *hidden})
        try:
            async with asyncio.timeout(_LISTING_SECONDS):
                if new_files:
                    known, untracked = await self._list_differences()
                    new = await self._find_new_files([*untracked, *known], set(known), result)
                else:
                    known, new = _split_paths(await self._git(*_LIST_MODIFIED)), []
        except TimeoutError:
            raise WorkspaceTooLargeError(
                f"Listing its files takes over {_LISTING_SECONDS} s."
            ) from None
        gone, present = self._classify(known, new, result)
        for option, paths in (("--force-remove", gone), ("--add", present)):
            if paths:
                listed = b"".join(os.fsencode(path) + b"\0" for path in paths)
                await self._git("update-index", "--remove", option, "-z", "--stdin", stdin=listed)
        if not self._last or self._last[0] != self._index_identity():
            tree = (await self._git("write-tree")).decode().strip()
            self._last = (self._index_identity(), tree)
        result.tree = self._last[1]
        return result

    async def folders_in(self, tree: str) -> set[str]:
        """List every folder in a stored tree."""
        return set(_split_paths(await self._git("ls-tree", "-r", "-d", "-z", "--name-only", tree)))

    async def changes(
        self, before: str, after: str
    ) -> dict[str, tuple[StoredVersion, StoredVersion]]:
        """Return the old and new version of each path that differs between two stored trees."""
        if before == after:
            return {}
        fields = _split_paths(
            await self._git("diff-tree", "-r", "-z", "--no-renames", before, after)
        )
        changes = {}
        for line, path in zip(fields[::2], fields[1::2], strict=True):
            old_mode, new_mode, old, new, _ = line.removeprefix(":").split()
            changes[path] = (_version(old_mode, old), _version(new_mode, new))
        return changes

    async def export(self, versions: Mapping[str, StoredVersion], folder: Path) -> None:
        """Write these stored versions as files under `folder`."""
        await self._fill_scratch_index(versions)
        await self._git("checkout-index", "--all", f"--prefix={folder}/", index="scratch")

    async def diff(
        self, changes: Mapping[str, tuple[StoredVersion, StoredVersion]], binary: bool
    ) -> bytes:
        """Format changes as a git patch, with the content of binary files only if `binary`."""
        trees = []
        for side in (0, 1):
            await self._fill_scratch_index(
                {path: versions[side] for path, versions in changes.items()}
            )
            trees.append((await self._git("write-tree", index="scratch")).decode().strip())
        return await self._git("diff-tree", "-r", "--binary" if binary else "-p", "-M", *trees)

    async def prune(self, keep: Iterable[str]) -> None:
        """Delete what neither these trees nor the latest snapshot need, unless it is recent."""
        await self._git("prune", "--expire=1.day.ago", *keep)

    def version_on_disk(self, path: str) -> StoredVersion:
        """Return the version that a snapshot would record for a path now.

        For what it would leave out, the result is "folder" or "other".
        """
        target = self.workspace / path
        try:
            status = target.lstat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        if stat.S_ISLNK(status.st_mode):
            mode, data = "120000", os.fsencode(os.readlink(target))
        elif stat.S_ISREG(status.st_mode) and status.st_size <= MAX_FILE_BYTES:
            mode, data = "100755" if status.st_mode & 0o100 else "100644", target.read_bytes()
        else:
            return "folder" if stat.S_ISDIR(status.st_mode) else "other"
        return f"{mode} {hashlib.sha1(b'blob %d' % len(data) + bytes(1) + data).hexdigest()}"

    def _initialize(self) -> None:
        if self._initialized and self._git_folder.exists():
            return
        for name in ("objects", "refs", "info"):
            make_private_dir(self._git_folder / name)
        for name, text in {
            "HEAD": "ref: refs/heads/unused\n",
            "config": _CONFIG,
            "info/attributes": _ATTRIBUTES,
            "info/exclude": exclude_patterns(self.workspace),
        }.items():
            (self._git_folder / name).write_text(text, errors="replace")
        self._initialized = True

    async def _list_differences(self) -> tuple[list[str], list[str]]:
        """List the files that differ from the index, and the topmost paths that it lacks."""
        try:
            async with asyncio.TaskGroup() as group:
                differing = group.create_task(self._git(*_LIST_MODIFIED))
                others = self._git("ls-files", "-z", "--others", "--directory")
                untracked = group.create_task(others)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return _split_paths(differing.result()), [
            p.rstrip("/") for p in _split_paths(untracked.result())
        ]

    async def _find_new_files(
        self, level: list[str], known: set[str], result: Snapshot
    ) -> list[str]:
        """The new files at and below these paths. What is ignored is noted, and not entered.

        Git's own walk would stop at a nested repository, and pass over empty folders.
        """
        new: list[str] = []
        root, hidden = f"{self.workspace}/", tuple(f"{path}/" for path in result.hidden)
        # A folder may have taken a known file's place.
        level = [p for p in dict.fromkeys(level) if p not in known or _is_folder(root + p)]
        while level := [path for path in level if not f"{path}/".startswith(hidden)]:
            query = os.fsencode("".join(f"./{path}\0" for path in level))
            output = await self._git("check-ignore", "--no-index", "-z", "--stdin", stdin=query)
            ignored = {path.removeprefix("./") for path in _split_paths(output)}
            ignored -= await asyncio.to_thread(self._user_indexes.filter_tracked, ignored)
            below: list[str] = []
            for count, path in enumerate(level):
                if path in ignored:
                    result.outside[path] = file_stamp(root + path)
                elif _is_folder(root + path):
                    result.folders.add(path)
                    with contextlib.suppress(OSError):
                        below += [f"{path}/{n}" for n in os.listdir(root + path) if n != ".git"]
                else:
                    new.append(path)
                if len(new) > MAX_NEW_FILES:
                    raise WorkspaceTooLargeError(
                        f"It has over {MAX_NEW_FILES:,} files that are not ignored."
                    )
                if count % 256 == 255:
                    await asyncio.sleep(0)  # for the time limit, and for a cancel
            level = below
        return new

    def _classify(
        self, known: list[str], new: list[str], result: Snapshot
    ) -> tuple[list[str], list[str]]:
        """Split paths into those to drop from the index and those to store."""
        gone, present, links_seen, total = [], [], [], 0
        root, hidden = f"{self.workspace}/", tuple(f"{path}/" for path in result.hidden)
        for path in (*known, *new):
            try:
                status = os.lstat(root + path)
            except OSError:
                gone.append(path)
                continue
            readable = stat.S_ISREG(status.st_mode) and os.access(root + path, os.R_OK)
            if f"{path}/".startswith(hidden):  # stored by a run that did not hide it
                gone.append(path)
            elif stat.S_ISLNK(status.st_mode) or (readable and status.st_size <= MAX_FILE_BYTES):
                present.append(path)
                total += status.st_size
                if stat.S_ISLNK(status.st_mode):
                    links_seen.append(path)
            else:
                gone.append(path)
                if stat.S_ISREG(status.st_mode):
                    result.skipped.add(path)
                    result.outside[path] = file_stamp(root + path)
        result.folders |= {folder for folder in folders_above(gone) if _is_folder(root + folder)}
        if total > MAX_NEW_BYTES:
            raise WorkspaceTooLargeError(
                f"It has over {MAX_NEW_BYTES >> 30} GiB of files that are not ignored."
            )
        # A link that has taken a folder's place must not be read through.
        links = tuple(f"{path}/" for path in links_seen if os.path.isdir(root + path))
        behind_links = {path for path in present if path.startswith(links)}
        return [*(set(gone) & set(known)), *behind_links], [
            p for p in present if p not in behind_links
        ]

    async def _fill_scratch_index(self, versions: Mapping[str, StoredVersion]) -> None:
        (self._git_folder / "scratch").unlink(missing_ok=True)
        lines = os.fsencode("".join(f"{v}\t{path}\0" for path, v in versions.items() if v))
        await self._git("update-index", "-z", "--index-info", stdin=lines, index="scratch")

    def _index_identity(self) -> object:
        with contextlib.suppress(FileNotFoundError):
            status = (self._git_folder / "index").stat()
            return status.st_ino, status.st_mtime_ns, status.st_size
        return None

    async def _git(self, *arguments: str, stdin: bytes = b"", index: str = "index") -> bytes:
        assert self._lock is not None
        process = await start_process(
            self._program,
            *arguments,
            cwd=self.workspace,
            # No configuration but Soba's own: the user's and the workspace's can name programs.
            env={
                "GIT_DIR": str(self._git_folder),
                "GIT_WORK_TREE": str(self.workspace),
                "GIT_INDEX_FILE": str(self._git_folder / index),
                "GIT_FLUSH": "0",
                "GIT_CONFIG_NOSYSTEM": "1",
                "GIT_CONFIG_GLOBAL": os.devnull,
                **{
                    name: os.environ[name]
                    for name in ("HOME", "XDG_CONFIG_HOME")
                    if name in os.environ
                },
            },
            stdin=asyncio.subprocess.PIPE if stdin else asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            pass_fds=[self._lock],
            start_new_session=True,
        )
        try:
            output, stderr = await process.communicate(stdin or None)
        finally:
            if process.returncode is None:
                signal_child(process, signal.SIGKILL)
                await process.communicate()
        if process.returncode and (arguments[0], process.returncode) != ("check-ignore", 1):
            reason = stderr.decode(errors="replace").strip().partition("\n")[0]
            raise StorageError(f"git {arguments[0]} failed: {reason or process.returncode}.")
        return output


def file_stamp(path: str) -> int | None:
    """A number that changes when a file does, or when a folder is replaced."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    if stat.S_ISDIR(status.st_mode):
        return status.st_ino
    return hash((status.st_ino, status.st_mtime_ns, status.st_size))


def folders_above(paths: Iterable[str]) -> set[str]:
    """Return every folder that holds one of these relative paths, at any depth."""
    found = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in found:
            found.add(path)
    return found


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _split_paths(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


def _version(mode: str, blob: str) -> StoredVersion:
    return None if mode == "000000" else f"{mode} {blob}"
