"""Handlers that take a file from an app before its run exists, and give it to the run's machine.

Their docstrings are published in the OpenAPI document.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

import sqlalchemy as sa
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from soba.core.hub_protocol import Count, Name
from soba.core.input_files import MAX_FILE_BYTES
from soba.core.stored_files import StoredFile
from soba.hub import file_store, machines, runs
from soba.hub.errors import ApiError, not_found
from soba.hub.http import authenticate_request, bearer_token, get_hub, json_response, validate
from soba.hub.tables import file_chunks, files

MAX_UNUSED_BYTES = 2 << 30
MAX_UNUSED_FILES = 2000

_CHECK_EVERY_BYTES = 4 << 20
_SILENCE_SECONDS = 60
_UPLOAD_SECONDS = 3600


async def upload_file(request: Request) -> Response:
    """Store the body's raw bytes, for the `files` or `images` of one run within a day."""
    hub, caller = get_hub(request), await authenticate_request(request)
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        raise ApiError(415, "invalid_request", "Send the file's own bytes as the body, not a form.")
    if int(request.headers.get("content-length", 0)) > MAX_FILE_BYTES:
        raise ApiError(413, "request_too_large", f"A file may have {MAX_FILE_BYTES:,} bytes.")
    await hub.db.run(_require_room, caller.app_id)
    size = 0

    async def body() -> AsyncIterator[bytes]:
        nonlocal size
        stream, checked, deadline = request.stream(), 0, time.monotonic() + _UPLOAD_SECONDS
        while True:
            try:
                async with asyncio.timeout(min(_SILENCE_SECONDS, deadline - time.monotonic())):
                    chunk = await anext(stream, None)
            except TimeoutError:
                raise ApiError(408, "request_timeout", "The file arrived too slowly.") from None
            if chunk is None:
                return
            # Uploads that began together must not each take all the room that was left.
            if (size := size + len(chunk)) - checked > _CHECK_EVERY_BYTES:
                await hub.db.run(_require_room, caller.app_id)
                checked = size
            yield chunk

    file_id = await file_store.save(hub.db, caller.app_id, body(), MAX_FILE_BYTES)
    return json_response(StoredFile(file_id, size), 201)


async def delete_upload(request: Request) -> Response:
    """Delete an upload that no run has taken."""
    hub, caller = get_hub(request), await authenticate_request(request, rate_limited=False)
    file_id = validate(request.path_params["id"], Name, "`id`")
    if not await hub.db.run(file_store.delete_unused, caller.app_id, [file_id]):
        raise not_found("unused upload")
    return Response(status_code=204)


async def download_input(request: Request) -> Response:
    """For the machine that is serving a run, with its token: one of the run's images or files."""
    hub = get_hub(request)
    run_id = validate(request.path_params["id"], Name, "`id`")
    number = validate(request.path_params["number"], Count, "`number`")
    file = await hub.db.run(_find_for_machine, bearer_token(request), run_id, number)
    headers = {"Content-Length": str(file.size), "Cache-Control": "no-store, no-transform"}
    chunks = file_store.read(hub.db, file.id)
    return StreamingResponse(chunks, 200, headers, "application/octet-stream")


def _find_for_machine(db: sa.Connection, token: str, run_id: str, number: int) -> sa.Row[Any]:
    if not (machine := machines.find_by_token(db, token)):
        raise ApiError(401, "invalid_token", "The machine's token is missing, wrong or revoked.")
    run = runs.find(db, run_id, machine.app_id)
    if run.machine_id != machine.id or not run.dispatched or run.finished is not None:
        raise not_found("run")
    return file_store.find(db, run_id, "input", str(number))


def _require_room(db: sa.Connection, app_id: str) -> None:
    unused = sa.select(files.c.id).filter_by(app_id=app_id, run_id=None)
    count = db.scalar(sa.select(sa.func.count()).select_from(unused.subquery())) or 0
    lengths = sa.func.sum(sa.func.length(file_chunks.c.data))
    size = db.scalar(sa.select(lengths).where(file_chunks.c.file_id.in_(unused))) or 0
    if count >= MAX_UNUSED_FILES or size >= MAX_UNUSED_BYTES:
        message = (
            f"An app may have {MAX_UNUSED_FILES:,} uploads, of {MAX_UNUSED_BYTES >> 30} GiB in "
            "all, that no run has taken. Use or delete some."
        )
        raise ApiError(429, "uploads_full", message, retry_after=5)
