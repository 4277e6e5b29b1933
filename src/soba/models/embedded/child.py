"""The process that downloads, converts and serves a model. Its argument is its private folder."""

import contextlib
import math
import os
import shutil
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

import msgspec

from soba.core.errors import ModelError
from soba.models.embedded import engine
from soba.models.embedded.model_cache import ModelCache
from soba.models.embedded.names import DEFAULT_WINDOW, LocalModel
from soba.models.embedded.reports import Failed, Job, Progress, Ready, Report, Tell

_SECONDS_BETWEEN_REPORTS = 0.25


class _Parent:
    def __init__(self) -> None:
        # Reports get a descriptor of their own, and whatever a library prints goes to the log.
        self._pipe = os.dup(1)
        os.dup2(2, 1)
        self._message = ""
        self._told = -math.inf

    def send(self, report: Report) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._pipe, msgspec.json.encode(report) + b"\n")

    def tell(self, message: str, done: int | None = None, total: int | None = None) -> None:
        """Pass on the first and the last report of a stage, and a few a second between them."""
        now = time.monotonic()
        due = now - self._told >= _SECONDS_BETWEEN_REPORTS
        if due or message != self._message or done == total:
            self._message, self._told = message, now
            self.send(Progress(message, done, total))


def _end_with_parent(private: Path) -> NoReturn:
    """The kernel closes the parent's end of standard input however the parent dies."""
    sys.stdin.buffer.read()
    shutil.rmtree(private, ignore_errors=True)
    os._exit(0)


def _model_files(job: Job, window: int, tell: Tell) -> list[Path]:
    if isinstance(job.source, LocalModel):
        return [Path(job.source.path)]
    shelf = ModelCache(Path(job.models), job.source.name)
    if not shelf.files():
        # A model that is ready starts without the import of numpy and of the hub's client.
        from soba.models.embedded.install import install

        install(job.source, shelf, window, tell)
    shelf.clear_unfinished()
    return shelf.files()


def main() -> None:
    private = Path(sys.argv[1])
    parent = _Parent()
    job = msgspec.json.decode(sys.stdin.buffer.readline(), type=Job)
    watcher = threading.Thread(target=_end_with_parent, args=(private,))
    window = job.context_window or DEFAULT_WINDOW
    watcher.start()
    try:
        files = _model_files(job, window, parent.tell)
        parent.tell(f"Loading {job.source.name}")
        with engine.running(job.source, files, window, private) as granted:
            parent.send(Ready(granted))
            watcher.join()
    except ModelError as error:
        parent.send(Failed(error.code, str(error)))
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"[:500]
        parent.send(Failed("engine", f"Cannot start {job.source.name}. {cause}"))


if __name__ == "__main__":
    main()
