"""Putting a run's images and files into its request to a hub. Large ones are uploaded first."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Sequence

import httpx2
import msgspec
from msgspec.structs import replace

from soba.client.backoff import Backoff
from soba.core.errors import ConfigError
from soba.core.hub_protocol import RunRequest
from soba.core.images import Image
from soba.core.input_files import CHUNK_BYTES, InputFile, check_image_count
from soba.core.stored_files import StoredFile

_MAX_INLINE_BYTES = 1 << 20
"""How much goes into the request's own JSON, in all."""
_RETRY_SECONDS = 10
_DISCARD_SECONDS = 3


class _Cancelled(Exception):
    pass


async def with_attachments(
    http: httpx2.AsyncClient,
    request: RunRequest,
    images: Sequence[Image],
    files: Sequence[InputFile],
    is_cancelled: Callable[[], bool] = bool,
) -> RunRequest:
    """Return `request` with the images and the files. Raises SobaError.

    Once `is_cancelled()`, it stops uploading and returns `request`, which must then not be posted.
    """
    check_image_count(len(images))
    contents: list[bytes | StoredFile] = []
    room = _MAX_INLINE_BYTES
    try:
        for file in [*(InputFile("", image.data) for image in images), *files]:
            if file.size > room:
                contents.append(await _upload(http, file, is_cancelled))
                continue
            room -= file.size
            with file.open() as source:
                contents.append(source.read())
    except Exception as error:
        await discard_uploads(http, contents)
        if isinstance(error, _Cancelled):
            return request
        if isinstance(error, OSError):
            raise ConfigError(f"Cannot read the file {file.name}: {error.strerror}.") from error
        raise
    named = dict(zip((file.name for file in files), contents[len(images) :], strict=True))
    return replace(request, images=tuple(contents[: len(images)]) or None, files=named or None)


async def discard_uploads(http: httpx2.AsyncClient, contents: Iterable[bytes | StoredFile]) -> None:
    """Try to delete uploads that no run has taken, as they count against the app's limit."""
    with contextlib.suppress(httpx2.HTTPError, TimeoutError):
        async with asyncio.timeout(_DISCARD_SECONDS):
            for content in contents:
                if isinstance(content, StoredFile):
                    await http.delete(f"/v1/files/{content.id}")


async def _upload(
    http: httpx2.AsyncClient, file: InputFile, is_cancelled: Callable[[], bool]
) -> StoredFile:
    async def chunks() -> AsyncIterator[bytes]:
        with file.open() as source:
            while chunk := await asyncio.to_thread(source.read, CHUNK_BYTES):
                if is_cancelled():
                    raise _Cancelled
                yield chunk

    headers = {"Content-Type": "application/octet-stream"}
    backoff = None  # its time counts from the first failure, as an upload can take long
    while not is_cancelled():
        try:
            response = await http.post("/v1/files", content=chunks(), headers=headers)
        except httpx2.HTTPError as error:
            backoff = backoff or Backoff(http, _RETRY_SECONDS)
            await backoff.after_connection_error(error)
            continue
        if response.is_success:
            return msgspec.json.decode(response.content, type=StoredFile)
        if response.status_code == 404:
            raise ConfigError(
                "The hub takes no `files` or `images`: it has an older Soba, "
                "or its address is wrong."
            )
        backoff = backoff or Backoff(http, _RETRY_SECONDS)
        await backoff.after_error_response(response)
    raise _Cancelled
