"""Copying bytes both ways between two connections."""

import asyncio
import socket
import struct
from contextlib import suppress

from soba.tools.network.connector import Streams

_CHUNK_BYTES = 1 << 18
_NO_LINGER = struct.pack("ii", 1, 0)


async def relay(first: Streams, second: Streams) -> None:
    """Join two connections until both have finished sending, and then close them.

    The end of one's data is passed on as a half-close, and neither is read faster than the other
    takes its data. A failure or a cancel resets both, so a cut-off stream never looks complete.
    """
    try:
        async with asyncio.TaskGroup() as directions:
            directions.create_task(_copy(first[0], second[1]))
            directions.create_task(_copy(second[0], first[1]))
        for _, writer in (first, second):
            writer.close()
            await writer.wait_closed()
    except* OSError:
        pass
    finally:
        reset(first[1])
        reset(second[1])


def reset(writer: asyncio.StreamWriter) -> None:
    """End a connection so that its peer gets an error. It does nothing to one that has closed."""
    with suppress(OSError):
        if (opened := writer.get_extra_info("socket")) and opened.fileno() >= 0:
            opened.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
            writer.transport.abort()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while chunk := await reader.read(_CHUNK_BYTES):
        writer.write(chunk)
        await writer.drain()
    if writer.can_write_eof():
        writer.write_eof()
    else:  # TLS has no half-close
        writer.close()
