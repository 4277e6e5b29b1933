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
from soba.models.embedded.child_protocol import (
    LOG_NAME,
    SOCKET_NAME,
    ChildReport,
    ModelServerFailed,
    ModelServerProgress,
    ModelServerReady,
    ServeModelRequest,
)
from soba.models.embedded.model_source import ModelSource, parse_model_name
from soba.system import process
from soba.system.http import no_proxy_variable
from soba.system.process import signal_child

# What Python, huggingface_hub and the engine need. No provider's key is among them.
_INHERITED_VARIABLES = {
    *("PATH", "HOME", "LANG", "XDG_CACHE_HOME", "REQUESTS_CA_BUNDLE"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy"),
    *("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONUTF8", "PYTHONDONTWRITEBYTECODE"),
    *("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"),
    *("HF_ENDPOINT", "HF_HOME", "HF_TOKEN", "HF_TOKEN_PATH"),
}
_INHERITED_PREFIXES = ("HF_HUB_", "SSL_CERT_", "LC_", "GGML_")

# A socket's path holds 103 bytes on macOS, and the private folder and the socket take 25 of them.
_MAX_TEMP_PATH_BYTES = 78


class EmbeddedServer(Struct, frozen=True):
    """A running embedded model: Chat Completions at http://localhost/v1 over a Unix socket."""

    socket: str
    context_window: int


def check(model: str) -> None:
    """Validate a model's name and the `embedded` extra, offline. Raises ConfigError."""
    _checked_source(model)


def _checked_source(model: str) -> ModelSource:
    require_extra("embedded", "xllamacpp", "gguf", "huggingface_hub")
    return parse_model_name(model)


@contextlib.asynccontextmanager
async def serve(
    model: str, folder: Path, *, context_window: int | None, emit: Emit
) -> AsyncIterator[EmbeddedServer]:
    """Serve `model` until the block ends, first downloading it into `folder` if need be."""
    request = ServeModelRequest(_checked_source(model), str(folder.absolute()), context_window)
    async with contextlib.AsyncExitStack() as stack:
        try:
            private_dir = Path(stack.enter_context(_private_folder())).resolve()
            child = await _start(private_dir)
        except OSError as error:
            raise ModelError("engine", f"Cannot start the embedded model: {error}.") from error
        stack.push_async_callback(_kill, child)
        ready = await _wait_until_ready(child, request, private_dir / LOG_NAME, emit)
        yield EmbeddedServer(str(private_dir / SOCKET_NAME), ready.context_window)


def _private_folder() -> tempfile.TemporaryDirectory[str]:
    temp = os.path.realpath(tempfile.gettempdir())
    parent = temp if len(os.fsencode(temp)) <= _MAX_TEMP_PATH_BYTES else "/tmp"
    return tempfile.TemporaryDirectory(prefix="soba-", dir=parent, ignore_cleanup_errors=True)


async def _start(private_dir: Path) -> asyncio.subprocess.Process:
    with (private_dir / LOG_NAME).open("ab") as log:
        return await process.start_process(
            *(sys.executable, "-P", "-m", "soba.models.embedded.child", private_dir),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=log,
            env=_environment(),
            # Not the workspace: llama.cpp looks for its back ends in the working directory.
            cwd=private_dir,
            # Ctrl-C at the terminal cancels a run, and the model must outlive that.
            start_new_session=True,
        )


def _environment() -> dict[str, str]:
    kept = {
        k: v
        for k, v in os.environ.items()
        if k in _INHERITED_VARIABLES or k.startswith(_INHERITED_PREFIXES)
    }
    return kept | {
        "no_proxy": no_proxy_variable(),
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_VERBOSITY": "error",
    }


async def _wait_until_ready(
    child: asyncio.subprocess.Process, request: ServeModelRequest, log: Path, emit: Emit
) -> ModelServerReady:
    """Send the child its request, and emit its progress until it is ready."""
    # The pipe then stays open. Its closing is how the child learns that Soba is gone.
    cast(asyncio.StreamWriter, child.stdin).write(msgspec.json.encode(request) + b"\n")
    async for line in cast(asyncio.StreamReader, child.stdout):
        report: ChildReport = msgspec.json.decode(line, type=ChildReport)
        match report:
            case ModelServerProgress(message, done, total):
                emit(Notice(code="progress", message=message, done=done, total=total))
            case ModelServerFailed(code, message):
                raise ModelError(code, strip_control_characters(message))
            case ModelServerReady():
                return report
    raise ModelError("engine", _crash_message(await child.wait(), log))


def _crash_message(status: int, log: Path) -> str:
    if status == -signal.SIGKILL:
        return "The embedded model was killed as it started, most likely for lack of memory."
    how = signal.strsignal(-status) if status < 0 else f"exit code {status}"
    lines = strip_control_characters(log.read_text(errors="replace")).strip().splitlines()
    # A failed assertion in the engine is followed by a backtrace, which tells a user nothing.
    detail = next((line for line in lines if "GGML_ASSERT" in line), lines[-1] if lines else "")
    return f"The embedded model crashed as it started ({how}). {detail[:300]}".strip()


async def _kill(child: asyncio.subprocess.Process) -> None:
    # The child holds nothing that SIGKILL could corrupt, so it gets no grace period.
    signal_child(child, signal.SIGKILL)
    if child.stdin:
        child.stdin.close()
    await child.wait()
