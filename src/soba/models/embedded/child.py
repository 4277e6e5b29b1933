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
from soba.models.embedded import llama_server
from soba.models.embedded.child_protocol import (
    ChildReport,
    ModelServerFailed,
    ModelServerProgress,
    ModelServerReady,
    ProgressCallback,
    ServeModelRequest,
)
from soba.models.embedded.download_cache import ModelDownloadCache
from soba.models.embedded.model_source import DEFAULT_WINDOW, LocalModelFile

_SECONDS_BETWEEN_REPORTS = 0.25


class _ParentPipe:
    """The pipe on which the child sends its reports to Soba."""

    def __init__(self) -> None:
        # Reports get a descriptor of their own, and whatever a library prints goes to the log.
        self._pipe = os.dup(1)
        os.dup2(2, 1)
        self._message = ""
        self._last_sent_at = -math.inf

    def send(self, report: ChildReport) -> None:
        """Write one report, ignoring a parent that has gone."""
        with contextlib.suppress(BrokenPipeError):
            os.write(self._pipe, msgspec.json.encode(report) + b"\n")

    def report_progress(
        self, message: str, done: int | None = None, total: int | None = None
    ) -> None:
        """Send the first and last progress report of a stage, and a few a second in between."""
        now = time.monotonic()
        due = now - self._last_sent_at >= _SECONDS_BETWEEN_REPORTS
        if due or message != self._message or done == total:
            self._message, self._last_sent_at = message, now
            self.send(ModelServerProgress(message, done, total))


def _exit_with_parent(private_dir: Path) -> NoReturn:
    """Wait for the parent to die, then remove the private folder and exit.

    The kernel closes the parent's end of standard input however the parent dies.
    """
    sys.stdin.buffer.read()
    shutil.rmtree(private_dir, ignore_errors=True)
    os._exit(0)


def _model_files(
    request: ServeModelRequest, window: int, report_progress: ProgressCallback
) -> list[Path]:
    if isinstance(request.source, LocalModelFile):
        return [Path(request.source.path)]
    cache = ModelDownloadCache(Path(request.models), request.source.name)
    if not cache.files():
        # A model that is ready starts without importing numpy and huggingface_hub.
        from soba.models.embedded.install import install

        install(request.source, cache, window, report_progress)
    cache.clear_staging()
    return cache.files()


def main() -> None:
    """Read a request from standard input, then install and serve its model until Soba exits."""
    private_dir = Path(sys.argv[1])
    parent = _ParentPipe()
    request = msgspec.json.decode(sys.stdin.buffer.readline(), type=ServeModelRequest)
    watcher = threading.Thread(target=_exit_with_parent, args=(private_dir,))
    window = request.context_window or DEFAULT_WINDOW
    watcher.start()
    try:
        files = _model_files(request, window, parent.report_progress)
        parent.report_progress(f"Loading {request.source.name}")
        with llama_server.run_server(request.source, files, window, private_dir) as actual_window:
            parent.send(ModelServerReady(actual_window))
            watcher.join()
    except ModelError as error:
        parent.send(ModelServerFailed(error.code, str(error)))
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"[:500]
        parent.send(ModelServerFailed("engine", f"Cannot start {request.source.name}. {cause}"))


if __name__ == "__main__":
    main()
