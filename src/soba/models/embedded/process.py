"""Starting the child process that serves a model, and ending it."""

import asyncio
import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import cast

import msgspec
from msgspec import Struct

from soba.config.extras import require_extra
from soba.core.errors import ModelError
from soba.core.events import Emit, Notice
from soba.core.text import strip_control_characters
from soba.models.embedded.names import Source, parse
from soba.models.embedded.reports import LOG, SOCKET, Failed, Job, Progress, Ready, Report
from soba.system import process

# What Python, the hub's client and the engine need. No provider's key is among them.
_VARIABLES = {
    *("PATH", "HOME", "LANG", "XDG_CACHE_HOME", "REQUESTS_CA_BUNDLE"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy"),
    *("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONUTF8", "PYTHONDONTWRITEBYTECODE"),
    *("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"),
    *("HF_ENDPOINT", "HF_HOME", "HF_TOKEN", "HF_TOKEN_PATH"),
}
_PREFIXES = ("HF_HUB_", "SSL_CERT_", "LC_", "GGML_")

# A socket's path holds 103 bytes on macOS, and the private folder and the socket take 25 of them.
_LONGEST_TEMP = 78


class Served(Struct, frozen=True):
    """Chat Completions at http://localhost/v1, over the Unix socket at `socket`."""

    socket: str
    context_window: int


def check(model: str) -> None:
    """Raise ConfigError for whatever is wrong with `model` that shows with no network."""
    _source(model)


def _source(model: str) -> Source:
    require_extra("embedded", "xllamacpp", "gguf", "huggingface_hub")
    return parse(model)


@contextlib.asynccontextmanager
async def serve(
    model: str, folder: Path, *, context_window: int | None, emit: Emit
) -> AsyncIterator[Served]:
    """Serve `model` until the block ends, first downloading it into `folder` if need be."""
    job = Job(_source(model), str(folder.absolute()), context_window)
    async with contextlib.AsyncExitStack() as stack:
        try:
            private = Path(stack.enter_context(_private_folder())).resolve()
            child = await _start(private)
        except OSError as error:
            raise ModelError("engine", f"Cannot start the embedded model: {error}.") from error
        stack.push_async_callback(_end, child)
        ready = await _follow(child, job, private / LOG, emit)
        yield Served(str(private / SOCKET), ready.context_window)


def _private_folder() -> tempfile.TemporaryDirectory[str]:
    temp = os.path.realpath(tempfile.gettempdir())
    parent = temp if len(os.fsencode(temp)) <= _LONGEST_TEMP else "/tmp"
    return tempfile.TemporaryDirectory(prefix="soba-", dir=parent, ignore_cleanup_errors=True)


async def _start(private: Path) -> asyncio.subprocess.Process:
    with (private / LOG).open("ab") as log:
        return await process.start_process(
            *(sys.executable, "-P", "-m", "soba.models.embedded.child", private),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=log,
            env=_environment(),
            # Not the workspace: llama.cpp looks for its back ends in the working directory.
            cwd=private,
            # Ctrl-C at the terminal cancels a run, and the model must outlive that.
            start_new_session=True,
        )


def _environment() -> dict[str, str]:
    kept = {k: v for k, v in os.environ.items() if k in _VARIABLES or k.startswith(_PREFIXES)}
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    return kept | {
        "no_proxy": "*" if direct == "*" else f"{direct or ''},localhost,127.0.0.1,::1".lstrip(","),
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_VERBOSITY": "error",
    }


async def _follow(child: asyncio.subprocess.Process, job: Job, log: Path, emit: Emit) -> Ready:
    """Give the child its job, and pass its progress on until it is ready."""
    # The pipe then stays open. Its closing is how the child learns that Soba is gone.
    cast(asyncio.StreamWriter, child.stdin).write(msgspec.json.encode(job) + b"\n")
    async for line in cast(asyncio.StreamReader, child.stdout):
        report: Report = msgspec.json.decode(line, type=Report)
        match report:
            case Progress(message, done, total):
                emit(Notice(code="progress", message=message, done=done, total=total))
            case Failed(code, message):
                raise ModelError(code, strip_control_characters(message))
            case Ready():
                return report
    raise ModelError("engine", _obituary(await child.wait(), log))


def _obituary(status: int, log: Path) -> str:
    if status == -signal.SIGKILL:
        return "The embedded model was killed as it started, most likely for lack of memory."
    how = signal.strsignal(-status) if status < 0 else f"exit code {status}"
    lines = strip_control_characters(log.read_text(errors="replace")).strip().splitlines()
    # A failed assertion in the engine is followed by a backtrace, which tells a user nothing.
    said = next((line for line in lines if "GGML_ASSERT" in line), lines[-1] if lines else "")
    return f"The embedded model crashed as it started ({how}). {said[:300]}".strip()


async def _end(child: asyncio.subprocess.Process) -> None:
    # The child keeps nothing that an abrupt end could spoil, so it gets no time to tidy up.
    with contextlib.suppress(ProcessLookupError):
        child.kill()
    if child.stdin:
        child.stdin.close()
    await child.wait()
