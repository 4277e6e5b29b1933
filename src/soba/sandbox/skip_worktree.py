"""Marking files skip-worktree in the user's git index, for as long as any command needs that.

Commands overlap, even across sessions. So each holds a shared lock, and the last to end removes the
marks. They are recorded before they are set, which tells them from the user's own, even after a
crash.

This file also runs as a script, once Soba has been killed. It can import only the standard library.
"""

import fcntl
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

_ATTEMPTS, _RETRY_SECONDS = 10, 0.1
_TIMEOUT_SECONDS = 30
_RUN_IF_ABANDONED = 'read _ || exec "$@"'


class SkipWorktreeMarks:
    """One command's share in the marks of one index. Its methods block, and can raise OSError."""

    def __init__(self, git: str, variables: Mapping[str, str], folder: Path, share: int) -> None:
        """`folder` is the same for all who use this index, and `share` is a descriptor of it.

        `variables` name the index, the work tree and a throwaway GIT_DIR. `release` removes that
        folder, and closes `share`.
        """
        self._git = git
        self._variables = variables
        self._folder = folder
        self._share = share
        self._record = folder / "marked"
        self._watcher: subprocess.Popen[bytes] | None = None

    def release_if_killed(self, python: Sequence[str]) -> None:
        """Start a process that calls `release` if this one dies first. `python` runs this file."""
        arguments = [*python, self._git, str(self._folder), str(self._share)]
        self._watcher = subprocess.Popen(
            ["/bin/sh", "-c", _RUN_IF_ABANDONED, "sh", *arguments],
            cwd="/",
            env=self._variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[self._share],
            start_new_session=True,
        )

    def acquire(self, find_unmarked: Callable[[], list[str]]) -> None:
        """Keep the present marks in place, and add those that are missing, if git can."""
        with self._exclusive() as lock:
            fcntl.flock(self._share, fcntl.LOCK_SH)
            if names := find_unmarked():
                earlier = self._recorded()
                self._save([*dict.fromkeys([*earlier, *names])])
                if not self._update("--skip-worktree", names, lock):
                    self._save(earlier)

    def release(self) -> bool:
        """Remove the marks unless another command needs them. False means that git was locked."""
        try:
            with self._exclusive() as lock:
                fcntl.flock(self._share, fcntl.LOCK_UN)
                try:
                    fcntl.flock(self._share, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    return True
                fcntl.flock(self._share, fcntl.LOCK_UN)
                return self._unmark(lock)
        finally:
            os.close(self._share)
            shutil.rmtree(self._variables["GIT_DIR"], ignore_errors=True)
            if self._watcher:
                self._watcher.communicate(b"\n")

    def _unmark(self, lock: int) -> bool:
        if (names := self._recorded()) and not self._update("--no-skip-worktree", names, lock):
            for name in names:  # one that has left the index fails the whole list
                if not self._update("--no-skip-worktree", [name], lock) and self._is_git_locked():
                    return False
        self._save([])
        return True

    @contextmanager
    def _exclusive(self) -> Iterator[int]:
        with open(self._folder / "lock", "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file.fileno()

    def _recorded(self) -> list[str]:
        with suppress(FileNotFoundError):
            return os.fsdecode(self._record.read_bytes()).split("\0")[:-1]
        return []

    def _save(self, names: Sequence[str]) -> None:
        (new := self._record.with_suffix(".new")).write_bytes(_nul_terminated(names))
        new.replace(self._record)

    def _update(self, option: str, names: Sequence[str], lock: int) -> bool:
        """Run `git update-index`, waiting a little for the user's git. Return whether it worked."""
        for attempt in range(_ATTEMPTS):
            link_shared_indexes(self._variables)
            with suppress(subprocess.SubprocessError):
                subprocess.run(
                    [self._git, "update-index", "-z", option, "--stdin"],
                    input=_nul_terminated(names),
                    cwd=self._variables["GIT_WORK_TREE"],
                    env=self._variables,
                    capture_output=True,
                    check=True,
                    timeout=_TIMEOUT_SECONDS,
                    pass_fds=[lock],  # if Soba is killed now, the script waits for this git
                    start_new_session=True,
                )
                return True
            if self._is_git_locked():
                time.sleep(_RETRY_SECONDS)
            elif attempt:  # the first may have met a lock that has just gone
                break
        return False

    def _is_git_locked(self) -> bool:
        return os.path.lexists(f"{self._variables['GIT_INDEX_FILE']}.lock")


def link_shared_indexes(variables: Mapping[str, str]) -> None:
    """Let a throwaway GIT_DIR find the shared half of a split GIT_INDEX_FILE."""
    for half in Path(variables["GIT_INDEX_FILE"]).parent.glob("sharedindex.*"):
        with suppress(FileExistsError):
            Path(variables["GIT_DIR"], half.name).symlink_to(half)


def _nul_terminated(names: Sequence[str]) -> bytes:
    return os.fsencode("".join(f"{name}\0" for name in names))


if __name__ == "__main__":
    SkipWorktreeMarks(sys.argv[1], os.environ, Path(sys.argv[2]), int(sys.argv[3])).release()
