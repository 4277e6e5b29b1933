"""A home's one worker process: its lock, its connections' state, and starting or stopping it."""

import contextlib
import fcntl
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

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
    path = log_file(home)
    if path.exists() and path.stat().st_size > _MAX_LOG_BYTES:
        path.replace(path.with_suffix(".log.1"))
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as log:
        return subprocess.Popen(
            [*WORKER_COMMAND, "--max-runs", str(max_runs)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            env=with_absolute_paths(os.environ),
            start_new_session=True,
        )


def stop_worker(home: HomePaths) -> bool:
    """End the home's worker as Ctrl-C would, and wait for it. Returns whether there was one."""
    if not (worker := running_worker(home)):
        return False
    if not worker.pid:
        raise ConfigError("The worker is of an older Soba. Stop it where it was started.")
    try:
        os.kill(worker.pid, signal.SIGTERM)
    except OSError as error:
        message = f"Cannot stop the worker, process {worker.pid}: {error.strerror}."
        raise SobaError(message) from error
    deadline = time.monotonic() + _STOP_SECONDS
    while (current := running_worker(home)) and current.pid in (worker.pid, None):
        if time.monotonic() > deadline:
            raise SobaError(f"The worker has not stopped. To force it: kill -9 {worker.pid}")
        time.sleep(_POLL_SECONDS)
    return True
