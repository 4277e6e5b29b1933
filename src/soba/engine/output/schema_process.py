"""Checking a schema, and validating against it, in a child process with limited processor time.

A pattern can backtrack for years, and references can double the work at each level. A thread
would not do: it cannot be stopped, and `re` holds the interpreter's lock while it matches.
"""

import asyncio
import contextlib
import hashlib
import os
import resource
import signal
import sys
import weakref
from pathlib import Path
from typing import Any

import msgspec

from soba.core.errors import ConfigError, SobaError
from soba.engine.output.schema_check import check_schema, encode_schema
from soba.system.process import signal_child, start_process
from soba.system.python import isolated_python

_CPU_SECONDS = 5
_MAX_MEMORY_BYTES = 1 << 30
_MAX_PROCESSES = 4
_MAX_REMEMBERED = 1024
_SCRIPT = (
    "import sys; sys.path += sys.argv[1:]; "
    "from soba.engine.output.schema_process import serve; serve()"
)

_passed: set[bytes] = set()
"""The digests of schemas that have passed, as an app sends the same few again and again."""
_slots = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore]()


class SchemaTooCostly(ConfigError):
    """The work on a schema went past the limit on time or on memory."""


async def check_foreign_schema(schema: dict[str, Any]) -> None:
    """Do as `check_schema` does, for a schema that another party sent. Raises ConfigError."""
    digest = hashlib.sha256(encode_schema(schema)).digest()
    if digest in _passed:
        return
    if problems := await _ask_child([schema]):
        raise ConfigError(problems[0])
    if len(_passed) >= _MAX_REMEMBERED:
        _passed.clear()
    _passed.add(digest)


async def schema_errors_in_child(schema: dict[str, Any], value: Any) -> list[str]:
    """Do as `schema_errors` does. Raises SchemaTooCostly."""
    return await _ask_child([schema, value])


async def _ask_child(request: list[Any]) -> list[str]:
    # The current folder may be a repository, which must not supply a module.
    folders = [path for path in sys.path if os.path.isabs(path) and Path(path) != Path.cwd()]
    command = [*isolated_python(_SCRIPT), str(Path(__file__).parents[3]), *folders]
    environment = {k: v for k, v in os.environ.items() if k == "LD_LIBRARY_PATH"}
    pipe = asyncio.subprocess.PIPE
    async with _slots.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(_MAX_PROCESSES)):
        child = await start_process(
            *command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, start_new_session=True
        )
        try:
            answer, complaint = await child.communicate(msgspec.json.encode(request))
        finally:
            signal_child(child, signal.SIGKILL)
            await child.wait()
    if child.returncode == 0:
        return msgspec.json.decode(answer, type=list[str])
    cause = complaint.decode(errors="replace").strip().rpartition("\n")[2]
    if child.returncode in (-signal.SIGKILL, -signal.SIGXCPU) or cause == "MemoryError":
        raise SchemaTooCostly(
            f"Applying the output schema takes over {_CPU_SECONDS} s or "
            f"{_MAX_MEMORY_BYTES >> 30} GiB. Simplify its patterns and references."
        )
    raise SobaError(f"The output schema could not be applied: {cause[:400]}")


def serve() -> None:
    """Be the child: read a schema, with or without a value, and write what is wrong."""
    from soba.engine.output.schema_errors import schema_errors

    # The kernel enforces these, so the child ends even if its parent has been killed.
    limits = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_CPU: _CPU_SECONDS,
        resource.RLIMIT_AS: _MAX_MEMORY_BYTES,
    }
    for kind, limit in limits.items():
        with contextlib.suppress(ValueError):  # it is lower already, or macOS lacks it
            resource.setrlimit(kind, (limit, limit))
    schema, *values = msgspec.json.decode(sys.stdin.buffer.read())
    problems = []
    if values:
        problems = schema_errors(schema, values[0])
    else:
        try:
            check_schema(schema)
        except ConfigError as error:
            problems = [str(error)]
    sys.stdout.buffer.write(msgspec.json.encode(problems))
