"""A home's one worker process: its lock, its connections' state, and starting or stopping it."""

import contextlib
import fcntl
import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec
from msgspec import Struct

from soba.config.home import HomePaths
from soba.core.errors import ConfigError, SobaError
from soba.system.files import make_private_dir, replace_file
from soba.worker.grants import worker_folder

_POLL_SECONDS = 0.05
_LOCK_ATTEMPTS = 5
_STOP_SECONDS = 30
_MAX_LOG_BYTES = 1 << 20
_STDOUT, _STDERR = 1, 2


class ConnectionState(Struct, frozen=True):
    """How a grant's connection to its hub stands. After `ended`, the worker tries no more."""

    state: Literal["connected", "retrying", "ended"]
    problem: str = ""


class RunningWorker(Struct, frozen=True):
    """A running worker, and its connections by grant id. An older worker reports neither."""

    pid: int | None = None
    connections: dict[str, ConnectionState] = {}
    version: int = 1


def log_file(home: HomePaths) -> Path:
    """The file to which a worker in the background writes."""
    return worker_folder(home) / "worker.log"


def _lock_file(home: HomePaths) -> Path:
    return worker_folder(home) / "lock"


def _connections_file(home: HomePaths) -> Path:
    return worker_folder(home) / "connections.json"


def _stop_file(home: HomePaths, pid: int) -> Path:
    return worker_folder(home) / f"stop.{pid}"


@contextlib.contextmanager
def worker_lock(home: HomePaths) -> Iterator[None]:
    """Make this process the home's worker. Raises ConfigError if it has one already."""
    make_private_dir(worker_folder(home))
    with _lock_file(home).open("a") as lock:
        for _ in range(_LOCK_ATTEMPTS):  # `running_worker` holds the lock for an instant
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(_POLL_SECONDS)
        else:
            raise ConfigError(
                "A worker is running already, and serves every grant. To end it: soba-worker stop"
            )
        _stop_file(home, os.getpid()).unlink(missing_ok=True)
        lock.truncate(0)
        with contextlib.suppress(OSError):  # a worker can serve on a full disk
            os.write(lock.fileno(), str(os.getpid()).encode())
        save_connections(home, {})
        try:
            yield
        finally:
            _connections_file(home).unlink(missing_ok=True)
            lock.truncate(0)


def save_connections(home: HomePaths, connections: dict[str, ConnectionState]) -> None:
    """Let other processes see this worker's connections, if the disk allows."""
    content = msgspec.json.encode(RunningWorker(os.getpid(), connections))
    with contextlib.suppress(OSError):
        replace_file(_connections_file(home), content, sync=False)


def running_worker(home: HomePaths) -> RunningWorker | None:
    """Return the home's worker, or None. The lock decides, so a killed one is never reported."""
    try:
        with _lock_file(home).open() as lock:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return None
            text = lock.read()
    except FileNotFoundError:
        return None
    pid = int(text) if text.isdecimal() else None
    with contextlib.suppress(OSError, ValueError):
        saved = msgspec.json.decode(_connections_file(home).read_bytes(), type=RunningWorker)
        if saved.pid == pid:
            return saved
    return RunningWorker(pid)


def start_in_background(home: HomePaths, max_runs: int) -> "subprocess.Popen[bytes]":
    """Start a worker that outlives this process and its terminal, and writes to `log_file`."""
    from soba.worker.service_file import WORKER_COMMAND, with_absolute_paths

    make_private_dir(worker_folder(home))
    with _open_log(home) as log:
        return subprocess.Popen(
            [*WORKER_COMMAND, "--max-runs", str(max_runs)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            env=with_absolute_paths(os.environ),
            start_new_session=True,
        )


def _open_log(home: HomePaths) -> BinaryIO:
    return open(log_file(home), "ab", opener=lambda name, flags: os.open(name, flags, 0o600))


def rotate_log(home: HomePaths) -> None:
    """Begin a new `log_file` if this process writes to it and it is full. One older one is kept."""
    with contextlib.suppress(OSError):
        path, written = log_file(home), os.fstat(_STDERR)
        if written.st_size > _MAX_LOG_BYTES and os.path.samestat(written, path.stat()):
            path.replace(path.with_suffix(".log.1"))
            with _open_log(home) as log:
                os.dup2(log.fileno(), _STDOUT)
                os.dup2(log.fileno(), _STDERR)


def is_asked_to_stop(home: HomePaths) -> bool:
    """Whether `stop_worker` is waiting for this process."""
    return _stop_file(home, os.getpid()).exists()


def stop_worker(home: HomePaths) -> bool:
    """End the home's worker as Ctrl-C would, and wait for it. Returns whether there was one.

    It asks with a file, and sends no signal: if a container or another host shares the home, the
    worker's process id may be another program's here.
    """
    if not (worker := running_worker(home)):
        return False
    if not worker.pid:
        raise ConfigError("The worker is of an older Soba. Stop it where it was started.")
    request, deadline = _stop_file(home, worker.pid), time.monotonic() + _STOP_SECONDS
    request.touch(0o600)
    while (current := running_worker(home)) and current.pid in (worker.pid, None):
        if time.monotonic() > deadline:
            raise SobaError(
                f"The worker has not stopped yet. To force it, on its machine: kill -9 {worker.pid}"
            )
        time.sleep(_POLL_SECONDS)
    request.unlink(missing_ok=True)
    return True
